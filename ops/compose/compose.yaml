# Two replicas with no route out, behind nginx, watched by Prometheus and Grafana. See docs/deploy.md.

x-locked-down: &locked-down
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *locked-down
  build: {context: ../.., target: cpu}
  entrypoint: [sh, /replica.sh]
  environment:
    REPLICAS: "2"
    REPLICA_THREADS: ${REPLICA_THREADS:-}
    REPLICA_MEMORY: ${REPLICA_MEMORY:-}
    GAVEL_MODEL: /models/${MODEL_NAME:-model}
    GAVEL_API_KEY_FILE: /run/secrets/api-key
    HF_HUB_OFFLINE: "1"
  volumes:
    - ./replica.sh:/replica.sh:ro
    - "${MODEL_DIR:?set MODEL_DIR to the absolute path of a checkpoint}:/models/${MODEL_NAME:-model}:ro"
  secrets: [api-key]
  networks: [inside]
  # Above --request-timeout, so that admitted requests finish.
  stop_grace_period: 330s

services:
  gavel-1: *replica
  gavel-2: *replica

  nginx:
    <<: *locked-down
    image: nginxinc/nginx-unprivileged:1.28-alpine
    volumes:
      - ../nginx/gavel.conf:/etc/nginx/conf.d/default.conf:ro
      - ./gavel-listen.conf:/etc/nginx/gavel-listen.conf:ro
      - ./gavel-replicas.conf:/etc/nginx/gavel-replicas.conf:ro
    tmpfs: [/tmp]
    ports: ["127.0.0.1:8080:8080"]
    networks: [inside, outside]
    depends_on: [gavel-1, gavel-2]
    # nginx is stopped first. On SIGQUIT it passes on the answers under way, which takes as long as they do.
    stop_signal: SIGQUIT
    stop_grace_period: 330s

  prometheus:
    <<: *locked-down
    image: prom/prometheus:v3.5.0
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [api-key]
    networks: [inside]

  grafana:
    <<: *locked-down
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gavel.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/gavel.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/gavel.yaml:ro
      - ../grafana:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    secrets: [grafana-password]
    ports: ["127.0.0.1:3000:3000"]
    networks: [inside, outside]

networks:
  inside: {internal: true}
  outside: {}

volumes:
  prometheus: {}
  grafana: {}

secrets:
  api-key: {file: secrets/api-key}
  grafana-password: {file: secrets/grafana-password}

# Scrapes each replica of the compose file directly: through nginx, their counters would mix.
# The key has no name, so it sees every key's usage.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: gavel
    authorization: {credentials_file: /run/secrets/api-key}
    static_configs:
      - targets: ["gavel-1:8080", "gavel-2:8080"]

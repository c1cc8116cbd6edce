apiVersion: 1
providers:
  - name: gavel
    options: {path: /etc/grafana/dashboards}

# Scrapes every Gavel pod, ready or not. Mount one of the API keys at the path below.
rule_files: [alerts.yml]
scrape_configs:
  - job_name: gavel
    scrape_interval: 15s
    authorization: {credentials_file: /etc/prometheus/gavel/key}
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: app.kubernetes.io/name=gavel}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}

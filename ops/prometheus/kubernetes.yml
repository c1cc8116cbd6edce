# Scrapes every Gavel pod, ready or not. Mount an API key at the path below: one with no name, or one whose name
# is given to --operator. Any other key sees only its own usage.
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

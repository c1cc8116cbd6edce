# Helm values for prometheus-adapter: each pod's admitted requests, for ../kubernetes/autoscaler.yaml.
rules:
  custom:
    - seriesQuery: gavel_queue_waiting{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: queue_depth}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (
          avg_over_time(gavel_queue_waiting{<<.LabelMatchers>>}[1m])
          + avg_over_time(gavel_queue_running{<<.LabelMatchers>>}[1m]))

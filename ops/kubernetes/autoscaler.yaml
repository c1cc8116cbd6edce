# `queue_depth` comes from prometheus-adapter, by the rule in ../prometheus/adapter.yml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gavel
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: gavel}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: queue_depth}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    # A new pod takes minutes to load, so add few at a time and keep them for a while.
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}

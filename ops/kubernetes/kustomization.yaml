apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, disruption-budget.yaml, autoscaler.yaml]
images:
  # The Dockerfile's `cuda` target, pushed to a registry of yours.
  - {name: gavel, newName: registry.example.com/gavel, newTag: 0.1.0-cuda}

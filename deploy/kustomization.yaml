apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - agent-account.yaml
  - agent-confinement.yaml
  - agent.yaml
  - device-classes.yaml

# NFD picks the nodes, Prometheus scrapes the agents, and two teams get half of the GPUs each.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: dra
  useNFDLabeling: true
  prometheusIntegration: true
  prometheus:
    labels:
      release: kube-prometheus-stack
  enableKueue: true
  kueue:
    equalResources:
      - name: research
        localQueues: [{name: gpu, namespace: research}]
      - name: production
        localQueues: [{name: gpu, namespace: production}]

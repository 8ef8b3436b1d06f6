# Installs NVIDIA's driver on the nodes labelled pool=h100. Change `version` to upgrade or to roll back.
apiVersion: gpuyard.dev/v1alpha1
kind: GPUDriver
metadata:
  name: h100
spec:
  nodeSelector: {pool: h100}
  repository: registry.example/nvidia
  version: 580.105.08
  upgradePolicy:
    autoUpgrade: true
    canaries: 2
    maxParallelUpgrades: 0
    maxUnavailable: 5%
    waitForCompletion: {podSelector: "batch.kubernetes.io/job-name", timeoutSeconds: 21600}

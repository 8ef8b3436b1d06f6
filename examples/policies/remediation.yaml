# Repairs faulty GPUs by itself, with a reboot of the node if a reset does not help.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: dra
  health:
    remediation:
      mode: auto
      allowReboot: true
      circuitBreaker:
        maxFailingNodes: 5%
        windowSeconds: 600
  disruption:
    maxUnavailable: 2

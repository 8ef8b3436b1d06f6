# Evicts pods from unhealthy GPUs, on a few nodes at a time, and pushes telemetry to an OTLP receiver.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: dra
  health:
    coreTemperatureThreshold: 90
    xids:
      hardware: [63]
    evictPods: true
  disruption:
    maxUnavailable: 2%
  otlp:
    http:
      endpoint: https://gateway.example:4318
      headers:
        - {name: Authorization, valueFrom: {name: otlp, key: header}}

# Lists the H100s that need a reset. No GPU is reset until you run `kubectl gpu recovery approve`.
apiVersion: gpuyard.dev/v1alpha1
kind: GPURecoveryPlan
metadata:
  name: h100
spec:
  deviceId: "0x2330"
  defaultResetType: nvidia

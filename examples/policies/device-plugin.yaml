# Extended resources such as nvidia.com/gpu, on one pool of nodes, without their integrated GPUs.
apiVersion: gpuyard.dev/v1alpha1
kind: ClusterPolicy
metadata:
  name: default
spec:
  resourceRegistration: dp
  nodeSelector:
    pool: gpu
  dp:
    denyIDs: ["0x4626", "0xa7a0"]
    byPathMode: all

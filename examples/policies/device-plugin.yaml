# Advertises the GPUs of one pool of nodes as extended resources, such as nvidia.com/gpu.
# The nodes' integrated GPUs are left out.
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

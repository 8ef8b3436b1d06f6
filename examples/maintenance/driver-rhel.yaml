# Installs NVIDIA's driver on RHEL nodes that reach only a mirror, with module parameters and the host's OFED.
# First create its three ConfigMaps in the controller's namespace:
#   kubectl -n gpuyard create configmap rhel-mirror --from-file=mirror.repo
#   kubectl -n gpuyard create configmap mirror-ca --from-file=mirror.pem
#   kubectl -n gpuyard create configmap nvidia-parameters --from-literal=nvidia.conf=NVreg_RestrictProfilingToAdminUsers=0
# mirror.repo trusts that CA with the line sslcacert=/etc/pki/ca-trust/extracted/pem/mirror.pem
apiVersion: gpuyard.dev/v1alpha1
kind: GPUDriver
metadata:
  name: rhel
spec:
  nodeSelector: {pool: rhel}
  repository: registry.example/nvidia
  version: 580.105.08
  repoConfig: {name: rhel-mirror}
  certConfig: {name: mirror-ca}
  kernelModuleConfig: {name: nvidia-parameters}
  rdma: {enabled: true, useHostMofed: true}
  upgradePolicy:
    autoUpgrade: true

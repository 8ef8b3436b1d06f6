# Claims a GPU behind an MPS daemon that gives each of the pod's processes half of its threads and 10 GiB.
# The ClusterPolicy needs `nvidia.allowMPS: true`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mps
spec:
  devices:
    requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com}
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters:
            apiVersion: resource.nvidia.com/v1beta1
            kind: GpuConfig
            sharing:
              strategy: MPS
              mpsConfig: {defaultActiveThreadPercentage: 50, defaultPinnedDeviceMemoryLimit: 10Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: mps
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimName: mps}
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, ls -R /dev/nvidia*]
      resources:
        claims: [{name: gpu}]

# Claims two GPUs that NVLink connects.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-pair
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 2
      constraints:
        - matchAttribute: gpuyard.dev/linkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: linked-pair
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: linked-pair
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c]
      args:
        - |
          find /dev -type c | grep -E 'nvidia|dri|mei' | sort
          trap exit TERM; sleep infinity & wait
      resources:
        claims:
          - name: gpu

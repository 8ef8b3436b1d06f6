# Claims an NVIDIA GPU for inference and an Intel GPU for video, both under one PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: both-vendors
spec:
  spec:
    devices:
      requests:
        - name: inference
          exactly:
            deviceClassName: gpu.nvidia.com
        - name: video
          exactly:
            deviceClassName: gpu.intel.com
      constraints:
        - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata:
  name: both-vendors
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: both-vendors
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

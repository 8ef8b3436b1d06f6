# Gives a monitoring pod every GPU of a node except integrated ones. Other pods can still claim those GPUs.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-admin
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
  namespace: gpu-admin
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.gpuyard.dev
            allocationMode: All
            adminAccess: true
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
  namespace: gpu-admin
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: admin-access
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

# Claims one Intel GPU. The same claim works with Intel's own DRA driver.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: intel-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.intel.com
---
apiVersion: v1
kind: Pod
metadata:
  name: intel-gpu
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: intel-gpu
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

# Claims a Blackwell GPU if one is free, and otherwise any Intel GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: first-available
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: blackwell
              deviceClassName: gpu.nvidia.com
              selectors:
                - cel:
                    expression: device.attributes['gpu.nvidia.com'].architecture == 'Blackwell'
            - name: intel
              deviceClassName: gpu.intel.com
---
apiVersion: v1
kind: Pod
metadata:
  name: first-available
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: first-available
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

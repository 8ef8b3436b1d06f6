# Claims a GPU of any vendor with 20 to 40 GiB of memory.
# The selector uses has(), because a GPU whose memory size is unknown lacks the attribute.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: by-memory
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpuyard.dev
            selectors:
              - cel:
                  expression: >-
                    has(device.attributes['gpuyard.dev'].memoryMiB) &&
                    device.attributes['gpuyard.dev'].memoryMiB >= 20480 &&
                    device.attributes['gpuyard.dev'].memoryMiB <= 40960
---
apiVersion: v1
kind: Pod
metadata:
  name: by-memory
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: by-memory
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

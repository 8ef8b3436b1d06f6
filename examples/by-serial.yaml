# Claims one GPU by its serial number, for example to test it after a repair. This serial is from `make demo`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: by-serial
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpuyard.dev
            selectors:
              - cel:
                  expression: device.attributes['gpuyard.dev'].serial == '1659852486069'
---
apiVersion: v1
kind: Pod
metadata:
  name: by-serial
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: by-serial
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

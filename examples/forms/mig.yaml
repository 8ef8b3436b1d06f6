# Claims two MIG instances on one GPU.
# The ClusterPolicy needs `nvidia.migOnDemand: true`, or a GPUPartitionLayout must have created the instances.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: mig
spec:
  devices:
    requests:
      - name: small
        exactly:
          deviceClassName: mig.nvidia.com
          count: 2
          selectors:
            - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '1g.10gb'"}
    constraints:
      - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpu, resourceClaimName: mig}
  containers:
    - name: main
      image: busybox:1.37
      command: [sh, -c, ls -R /dev/nvidia*]
      resources:
        claims: [{name: gpu}]

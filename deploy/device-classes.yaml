# A missing attribute aborts a selector, and during a migration the vendors' own slices share these
# driver names. So every attribute is guarded with has().
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel:
        expression: >-
          device.driver == 'gpu.nvidia.com' &&
          has(device.attributes['gpu.nvidia.com'].type) &&
          device.attributes['gpu.nvidia.com'].type == 'gpu'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.intel.com
spec:
  extendedResourceName: intel.com/gpu
  selectors:
    - cel:
        expression: device.driver == 'gpu.intel.com'
---
# Any whole GPU that gpuyard publishes.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.gpuyard.dev
spec:
  selectors:
    - cel:
        expression: >-
          has(device.attributes['gpuyard.dev'].type) &&
          device.attributes['gpuyard.dev'].type == 'gpu'

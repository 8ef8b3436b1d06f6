# Values for Kueue's own chart, 0.18 or later. This text replaces the chart's whole configuration.
managerConfig:
  controllerManagerConfigYaml: |-
    apiVersion: config.kueue.x-k8s.io/v1beta2
    kind: Configuration
    # These are the ports that the chart's pod and Services expect.
    health: {healthProbeBindAddress: ":8081"}
    metrics: {bindAddress: ":8443"}
    webhook: {port: 9443}
    integrations:
      frameworks: [batch/job, pod, deployment, statefulset]
    resources:
      deviceClassMappings:
      # A GPU is in its vendor's class and in gpu.gpuyard.dev, but may count under only one name.
      # gpu.nvidia.gpuyard.dev stands for nvidia.com/gpu where that also reaches MIG instances.
      - name: gpuyard.dev/gpu
        deviceClassNames: [gpu.gpuyard.dev, gpu.intel.com, gpu.nvidia.com, gpu.nvidia.gpuyard.dev]

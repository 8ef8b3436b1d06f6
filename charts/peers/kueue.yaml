# Values for Kueue's own chart, 0.18 or later. This text replaces the chart's whole configuration.
managerConfig:
  controllerManagerConfigYaml: |-
    apiVersion: config.kueue.x-k8s.io/v1beta2
    kind: Configuration
    # The ports that the chart's pod and Services expect.
    health: {healthProbeBindAddress: ":8081"}
    metrics: {bindAddress: ":8443"}
    webhook: {port: 9443}
    integrations:
      frameworks: [batch/job, pod, deployment, statefulset]
    resources:
      deviceClassMappings:
      - name: dra.gpu.nvidia.com
        deviceClassNames: [gpu.nvidia.com]
      - name: dra.gpu.intel.com
        deviceClassNames: [gpu.intel.com]
      - name: dra.gpu.gpuyard.dev
        deviceClassNames: [gpu.gpuyard.dev]

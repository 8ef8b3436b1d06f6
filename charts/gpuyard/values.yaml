# values.schema.json describes every value, and so does docs/reference/chart-values.md.

# The one image that the controller, the agents and the Helm hooks run.
image:
  repository: gpuyard
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The ClusterPolicy that the chart creates. `kubectl explain gpupolicy.spec` describes its fields.
policy:
  create: true
  name: default
  spec:
    resourceRegistration: dra

# GPUDrivers and ConfigMaps to create, each by its name. `kubectl gpu import --values` fills these in.
drivers: {}
configMaps: {}

# Facts about the GPU nodes. They apply under any ClusterPolicy.
agent:
  kubeletRoot: /var/lib/kubelet
  devicePluginDir: ""
  driverRoot: ""
  cdiDir: /var/run/cdi
  hostRoot: /
  podsFromKubelet: false
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 128Mi}

# The controller's Deployment. The Helm hooks are scheduled in the same way.
controller:
  replicas: 1
  logLevel: info
  priorityClassName: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  resources:
    requests: {cpu: 10m, memory: 192Mi}

# Where the history of the GPUs and their pods is stored: SQLite with a backup, SQLite on a volume, or PostgreSQL.
history:
  backup:
    enabled: true
  persistence:
    enabled: false
    existingClaim: ""
    storageClass: ""
    size: 10Gi
  postgres:
    secret: ""
    key: uri

# How the agent reaches the driver when it only observes beside NVIDIA's own stack, in the mode `none`.
driverAccess:
  runtimeClassName: ""
  gpuDraEnabled: false
  nriPlugin:
    enabled: false
    cdiDevice: management.nvidia.com/gpu=all
  additionalHostVolumes: []
  additionalVolumeMounts: []
  extraEnv: []

# Grafana dashboards, in a ConfigMap for Grafana's sidecar.
dashboards:
  enabled: false
  namespace: ""
  labels:
    grafana_dashboard: "1"

# The labels that the controller puts on the release's namespace.
namespaceLabels:
  adminAccess: true
  podSecurity: true

# GKE admits pods of a system priority class only into a namespace that has a ResourceQuota for that class.
priorityQuota: true

# On OpenShift, the agent and the vendors' exporters need a SecurityContextConstraints.
openshift:
  enabled: false
  scc: privileged

# This chart installs neither Node Feature Discovery nor Kueue. `install: true` fails, and prints the command that does.
nfd:
  install: false
kueue:
  install: false
  configMap: kueue-system/kueue-manager-config

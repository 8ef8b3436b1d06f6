# values.schema.json says what each of these means, and so does docs/reference/chart-values.md.
image:
  repository: gpuyard
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

policy:
  create: true
  name: default
  spec:
    resourceRegistration: dra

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

driverAccess:
  runtimeClassName: ""
  gpuDraEnabled: false
  nriPlugin:
    enabled: false
    cdiDevice: management.nvidia.com/gpu=all
  additionalHostVolumes: []
  additionalVolumeMounts: []
  extraEnv: []

dashboards:
  enabled: false
  namespace: ""
  labels:
    grafana_dashboard: "1"

namespaceLabels:
  adminAccess: true
  podSecurity: true

priorityQuota: true

openshift:
  enabled: false
  scc: privileged

nfd:
  install: false
kueue:
  install: false
  configMap: kueue-system/kueue-manager-config

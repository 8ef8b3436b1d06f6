# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterpolicies.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: ClusterPolicy
    plural: clusterpolicies
    shortNames:
    - gpupolicy
    singular: clusterpolicy
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Mode
      type: string
      jsonPath: .spec.resourceRegistration
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: DRA
      type: string
      jsonPath: .status.draStatus
    - name: DP
      type: string
      jsonPath: .status.devicePluginStatus
    - name: GPUs
      type: integer
      jsonPath: .status.gpus
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: How the cluster's GPUs are run. Only the oldest one counts.
        type: object
        required:
        - spec
        properties:
          spec:
            required:
            - resourceRegistration
            type: object
            x-kubernetes-validations:
            - fieldPath: .otlp
              message: cannot be combined with xpu.otlp
              rule: '!has(self.otlp) || !has(self.xpu) || !has(self.xpu.otlp)'
            properties:
              resourceRegistration:
                description: 'How GPUs are offered: through DRA, through device plugins, or not at all, beside another
                  stack. The node label `gpuyard.dev/mode` overrides it.'
                enum:
                - dra
                - dp
                - none
                type: string
              vendors:
                description: Whose GPUs are managed. Unset means all. The others' are left to their own stack.
                items:
                  enum:
                  - nvidia
                  - intel
                  type: string
                maxItems: 16
                minItems: 1
                type: array
                x-kubernetes-list-type: set
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                  type: string
                description: Where the agent runs. Labels that depend on a loaded driver are left out.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: every key must be a valid label key
                  rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
              tolerations:
                description: A list of core/v1 Toleration for the agent. Unset tolerates every taint. `NoExecute`
                  is always tolerated, since evicted pods need the agent to end.
                items:
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .operator
                    message: must be Exists when there is no key
                    rule: self.?key.orValue('') != '' || self.?operator.orValue('') == 'Exists'
                  - fieldPath: .value
                    message: must be empty when the operator is Exists
                    rule: self.?operator.orValue('') != 'Exists' || self.?value.orValue('') == ''
                  - fieldPath: .tolerationSeconds
                    message: needs the effect NoExecute
                    rule: '!has(self.tolerationSeconds) || self.?effect.orValue('''') == ''NoExecute'''
                  properties:
                    key:
                      maxLength: 317
                      type: string
                    operator:
                      enum:
                      - ''
                      - Equal
                      - Exists
                      - Lt
                      - Gt
                      type: string
                    value:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                      type: string
                    effect:
                      enum:
                      - ''
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    tolerationSeconds:
                      type: integer
                maxItems: 64
                type: array
              pullSecret:
                description: For the agent's image, after the installation's own.
                required: &id001
                - name
                type: object
                properties:
                  name:
                    description: In the controller's namespace.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
              logLevel:
                default: 2
                description: 0 is warnings, 1 and 2 info, 3 and 4 debug. `dp.logLevel` and `dra.logLevel` raise
                  it where they are above their defaults.
                maximum: 4
                minimum: 0
                type: integer
              useNFDLabeling:
                default: false
                description: Make a NodeFeatureRule, and run the agent only where NFD finds a GPU on the bus.
                type: boolean
              resourceMonitoring:
                default: false
                description: In `dp` mode, offer the monitoring resources. It is also needed for `prometheusIntegration`,
                  `xpu` and `dcgmExporter`.
                type: boolean
              prometheusIntegration:
                default: false
                description: Make ServiceMonitors and alerts for the Prometheus Operator.
                type: boolean
              prometheus:
                description: Settings for `prometheusIntegration`.
                type: object
                properties:
                  labels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                      type: string
                    description: For the objects, such as the `release` that kube-prometheus-stack selects.
                    maxProperties: 32
                    type: object
                    x-kubernetes-validations:
                    - message: every key must be a valid label key
                      rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                  interval:
                    default: 30s
                    description: Between scrapes.
                    maxLength: 16
                    pattern: ^[1-9][0-9]*[smh]$
                    type: string
                  alerts:
                    default: true
                    description: Make a PrometheusRule too.
                    type: boolean
                  runbookURL:
                    default: docs/tasks/respond-to-alerts.md
                    description: Where your copy of the runbook is. Each alert links to a section of it.
                    maxLength: 512
                    pattern: ^[^{}# ]+$
                    type: string
              enableKueue:
                default: false
                description: Make the queues in `kueue`.
                type: boolean
              kueue:
                description: Settings for `enableKueue`.
                type: object
                properties:
                  equalResources:
                    description: ClusterQueues that share the GPUs equally. Earlier ones get the remainder.
                    items:
                      required:
                      - name
                      - localQueues
                      type: object
                      properties:
                        name:
                          description: The ClusterQueue's name.
                          maxLength: 253
                          pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                          type: string
                        localQueues:
                          description: The LocalQueues that lead to it.
                          items:
                            required:
                            - name
                            - namespace
                            type: object
                            properties:
                              name:
                                description: What a workload gives as `kueue.x-k8s.io/queue-name`.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                              namespace:
                                description: It is not made for you.
                                maxLength: 63
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?)$
                                type: string
                          maxItems: 64
                          type: array
                          x-kubernetes-list-map-keys:
                          - namespace
                          - name
                          x-kubernetes-list-type: map
                    maxItems: 32
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                    x-kubernetes-validations:
                    - message: a LocalQueue may be in the localQueues of only one ClusterQueue
                      rule: self.all(a, a.localQueues.all(queue, self.exists_one(b, queue in b.localQueues)))
              inventory:
                description: Labels, annotations, history and export.
                type: object
                properties:
                  clusterName:
                    description: In records and in the history. Unset means the UID of the namespace kube-system.
                    maxLength: 253
                    pattern: ^[^\x00-\x20][^\x00-\x1f]*$
                    type: string
                  nodeLabels:
                    default: true
                    description: Label each node with its GPUs.
                    type: boolean
                  rescanIntervalSeconds:
                    default: 5
                    description: How often an agent looks at its GPUs when the kernel has told it of no change.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  podAnnotation:
                    description: For NVSentinel and the like.
                    type: object
                    properties:
                      enabled:
                        default: true
                        description: Keep `dgxc.nvidia.com/devices` on the pods that have GPUs.
                        type: boolean
                      maxConsecutiveFailures:
                        default: 10
                        description: For how many half-minutes in a row that may fail.
                        maximum: 100000
                        minimum: 1
                        type: integer
                  metadataFile:
                    description: The same.
                    type: object
                    properties:
                      enabled:
                        default: false
                        description: Write `gpu_metadata.json` on each node that has NVIDIA's GPUs.
                        type: boolean
                      path:
                        default: /var/lib/nvsentinel/gpu_metadata.json
                        description: On the node.
                        maxLength: 512
                        pattern: ^(/[A-Za-z0-9_-][A-Za-z0-9_.-]*){2,}$
                        type: string
                  retentionDays:
                    default: 400
                    description: How long the history keeps what has ended.
                    maximum: 36500
                    minimum: 1
                    type: integer
                  exporters:
                    description: Where records go.
                    items:
                      required:
                      - name
                      - type
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .http
                        message: goes with the type http
                        rule: has(self.http) == (self.type == 'http')
                      - fieldPath: .postgres
                        message: goes with the type postgres
                        rule: has(self.postgres) == (self.type == 'postgres')
                      - fieldPath: .s3
                        message: goes with the type s3
                        rule: has(self.s3) == (self.type == 's3')
                      properties:
                        name:
                          description: Its backlog is kept under this name.
                          maxLength: 63
                          pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?)$
                          type: string
                        type:
                          description: Each but `stdout` needs the section of that name.
                          enum:
                          - stdout
                          - http
                          - postgres
                          - s3
                          type: string
                        http:
                          description: An HTTP endpoint.
                          required:
                          - endpoint
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .endpoint
                            message: must be an http:// or https:// URL with a host
                            rule: '!has(self.endpoint) || self.endpoint.matches(''^(?i)https?://[^/?#:]'') && isURL(self.endpoint)'
                          - fieldPath: .endpoint
                            message: must have a port from 1 to 65535, or none
                            rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*:(0+|[0-9]{6,}|[7-9][0-9]{4}|6[6-9][0-9]{3}|65[6-9][0-9]{2}|655[4-9][0-9]|6553[6-9])([/?#]|$)'')'
                          - fieldPath: .endpoint
                            message: must not hold a user name or password; put credentials in token
                            rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*@'')'
                          properties:
                            endpoint:
                              description: Where each batch is posted.
                              maxLength: 2048
                              type: string
                            timeoutSeconds:
                              default: 30
                              description: For one request.
                              maximum: 600
                              minimum: 1
                              type: integer
                            token:
                              description: The Secret that holds a bearer token.
                              required: &id006
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: In the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                                key:
                                  description: The key in its data.
                                  maxLength: 253
                                  pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                  type: string
                        postgres:
                          description: A PostgreSQL table.
                          required:
                          - credentials
                          - database
                          type: object
                          properties:
                            credentials:
                              description: A Secret with `username` and `password`. It may also have `host`, and
                                the server's `ca.crt`.
                              required: *id001
                              type: object
                              properties:
                                name:
                                  description: In the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                            host:
                              description: If it is not in the Secret.
                              maxLength: 253
                              pattern: ^[A-Za-z0-9.:_-]+$
                              type: string
                            port:
                              default: 5432
                              description: The server's.
                              maximum: 65535
                              minimum: 1
                              type: integer
                            database:
                              description: Its name.
                              maxLength: 63
                              minLength: 1
                              type: string
                            sslMode:
                              default: require
                              description: As in libpq.
                              enum:
                              - disable
                              - allow
                              - prefer
                              - require
                              - verify-ca
                              - verify-full
                              type: string
                            table:
                              default: gpu
                              description: Its name, in any case.
                              maxLength: 63
                              pattern: ^[a-zA-Z_][a-zA-Z0-9_]*$
                              type: string
                            autoMigrate:
                              default: false
                              description: Make the table and its indexes if they are absent.
                              type: boolean
                        s3:
                          description: An S3 bucket.
                          required:
                          - bucket
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .endpoint
                            message: must be an http:// or https:// URL with a host
                            rule: '!has(self.endpoint) || self.endpoint.matches(''^(?i)https?://[^/?#:]'') && isURL(self.endpoint)'
                          - fieldPath: .endpoint
                            message: must have a port from 1 to 65535, or none
                            rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*:(0+|[0-9]{6,}|[7-9][0-9]{4}|6[6-9][0-9]{3}|65[6-9][0-9]{2}|655[4-9][0-9]|6553[6-9])([/?#]|$)'')'
                          - fieldPath: .endpoint
                            message: must not hold a user name or password; put credentials in credentials
                            rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*@'')'
                          properties:
                            bucket:
                              description: It is not made for you.
                              maxLength: 255
                              pattern: ^[A-Za-z0-9._-]+$
                              type: string
                            prefix:
                              default: ''
                              description: The start of each key.
                              maxLength: 512
                              type: string
                            region:
                              default: us-east-1
                              description: The bucket's.
                              maxLength: 63
                              pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                              type: string
                            partitionPattern:
                              default: year=%Y/month=%m/day=%d/hour=%H
                              description: The middle of each key. `%Y`, `%m`, `%d` and `%H` are filled in.
                              maxLength: 256
                              type: string
                            endpoint:
                              description: For a store other than Amazon's.
                              maxLength: 2048
                              type: string
                            credentials:
                              description: A Secret with `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Unset
                                uses the pod's cloud identity.
                              required: *id001
                              type: object
                              properties:
                                name:
                                  description: In the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                    maxItems: 8
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  repeatHours:
                    default: 12
                    description: After how long a node that has not changed is exported again. 0 is never.
                    maximum: 8760
                    minimum: 0
                    type: integer
                  maxBacklog:
                    default: 1000000
                    description: How many records may wait for one exporter. Beyond that the oldest are dropped,
                      and counted.
                    maximum: 10000000
                    minimum: 1
                    type: integer
              nvidia:
                description: For NVIDIA's GPUs.
                type: object
                x-kubernetes-validations:
                - fieldPath: .denyIDs
                  message: cannot be combined with allowIDs
                  rule: size(self.?allowIDs.orValue([])) == 0 || size(self.?denyIDs.orValue([])) == 0
                properties:
                  allowIDs:
                    description: Of this vendor's GPUs, offer only those with these PCI device IDs, such as `0x56c0`.
                      In every mode.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  denyIDs:
                    description: Offer none with these IDs. Not together with `allowIDs`.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  allowMPS:
                    default: false
                    description: Let claims ask for MPS, for which the controller runs a pod beside each. Turning
                      it off ends no daemon that runs.
                    type: boolean
                  migOnDemand:
                    default: false
                    description: In `dra` mode, offer every MIG placement of the GPUs that no layout has, and make
                      each when it is claimed. It needs the gate `DRAPartitionableDevices`.
                    type: boolean
                  migStrategy:
                    default: single
                    description: What MIG instances are offered as in `dp` mode.
                    enum:
                    - none
                    - single
                    - mixed
                    type: string
                  resetForMigMode:
                    default: false
                    description: When the agent cannot reset an idle GPU for a change of MIG mode, try again as
                      a maintenance of its node, which cordons the node and may evict that GPU's pods.
                    type: boolean
                  migConfigMap:
                    description: A ConfigMap whose `config.yaml`, in mig-parted's format, has more names for `nvidia.com/mig.config`.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
              dp:
                description: The filters and `byPathMode` are for Intel's GPUs only.
                type: object
                x-kubernetes-validations:
                - fieldPath: .denyIDs
                  message: cannot be combined with allowIDs
                  rule: size(self.?allowIDs.orValue([])) == 0 || size(self.?denyIDs.orValue([])) == 0
                properties:
                  allowIDs:
                    description: Of this vendor's GPUs, offer only those with these PCI device IDs, such as `0x56c0`.
                      In every mode.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  denyIDs:
                    description: Offer none with these IDs. Not together with `allowIDs`.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  byPathMode:
                    default: single
                    description: 'What a container gets of `/dev/dri/by-path` in `dp` mode: its GPUs'' entries,
                      the folder, or none.'
                    enum:
                    - single
                    - all
                    - none
                    type: string
                  logLevel:
                    default: 1
                    description: See `spec.logLevel`.
                    maximum: 4
                    minimum: 0
                    type: integer
                  affinity:
                    description: A core/v1 Affinity for the agent, when `resourceRegistration` is `dp`.
                    type: object
                    properties:
                      nodeAffinity:
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            required: &id004
                            - nodeSelectorTerms
                            type: object
                            properties:
                              nodeSelectorTerms:
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: &id002
                                        - key
                                        - operator
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: &id003
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                maxItems: 32
                                minItems: 1
                                type: array
                          preferredDuringSchedulingIgnoredDuringExecution:
                            items:
                              required: &id005
                              - weight
                              - preference
                              type: object
                              properties:
                                weight:
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                            maxItems: 32
                            type: array
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  plugin:
                    description: The image of Intel's device plugin.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  levelzero:
                    description: An image that Intel no longer uses.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
              dra:
                description: The fields of Intel's DRA section.
                type: object
                properties:
                  logLevel:
                    default: 0
                    description: See `spec.logLevel`.
                    maximum: 4
                    minimum: 0
                    type: integer
                  podHealthCheck:
                    default: true
                    description: Restart an agent that is stuck, in any mode.
                    type: boolean
                  affinity:
                    description: A core/v1 Affinity for the agent, when `resourceRegistration` is `dra`.
                    type: object
                    properties:
                      nodeAffinity:
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            required: *id004
                            type: object
                            properties:
                              nodeSelectorTerms:
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                maxItems: 32
                                minItems: 1
                                type: array
                          preferredDuringSchedulingIgnoredDuringExecution:
                            items:
                              required: *id005
                              type: object
                              properties:
                                weight:
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                            maxItems: 32
                            type: array
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  manageBinding:
                    default: false
                    description: Bind a GPU to VFIO for a claim, and back afterwards. Also take back one that is
                      `Orphaned`.
                    type: boolean
                  orphanAfterSeconds:
                    default: 600
                    description: How long a GPU may be bound to VFIO, with no claim, before it counts as `Orphaned`.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                  image:
                    description: The image of Intel's DRA driver.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
              health:
                description: When a GPU is unhealthy, and what follows.
                type: object
                properties:
                  coreTemperatureThreshold:
                    default: 100
                    description: "In \xB0C. A GPU is unhealthy above it, or at its own limit if that is lower, until\
                      \ it is 5 \xB0C below."
                    maximum: 130
                    minimum: 1
                    type: integer
                  memoryTemperatureThreshold:
                    default: 100
                    description: The same for its memory.
                    maximum: 130
                    minimum: 1
                    type: integer
                  checkIntervalSeconds:
                    default: 5
                    description: How often the GPUs are measured. Xids do not wait for it.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  xids:
                    description: Changes to the built-in table.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .application
                      message: may have no Xid that hardware has
                      rule: '!has(self.application) || !has(self.hardware) || self.application.all(xid, !(xid in
                        self.hardware))'
                    - fieldPath: .ignored
                      message: may have no Xid that hardware has
                      rule: '!has(self.ignored) || !has(self.hardware) || self.ignored.all(xid, !(xid in self.hardware))'
                    - fieldPath: .ignored
                      message: may have no Xid that application has
                      rule: '!has(self.ignored) || !has(self.application) || self.ignored.all(xid, !(xid in self.application))'
                    properties:
                      hardware:
                        description: These take a GPU out of service.
                        items:
                          maximum: 999
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      application:
                        description: These are recorded against its pods.
                        items:
                          maximum: 999
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      ignored:
                        description: These are only counted.
                        items:
                          maximum: 999
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      unknown:
                        description: What an Xid is that neither these lists nor the built-in table decides. If
                          unset, it only warns.
                        enum:
                        - hardware
                        - application
                        - ignored
                        type: string
                  waitForFabric:
                    default: true
                    description: Withhold a GPU until it has joined its NVLink fabric. Turn it off for shared NVSwitch
                      mode.
                    type: boolean
                  deviceTaints:
                    default: true
                    description: Turn it off if the API server has the gate `DRADeviceTaints` and the scheduler
                      has not.
                    type: boolean
                  evictPods:
                    default: false
                    description: Evict the pods of an unhealthy GPU, as far as `disruption` allows.
                    type: boolean
              disruption:
                description: The one budget for maintenance, and for evictions that nobody has asked for by name.
                type: object
                properties:
                  maxUnavailable:
                    default: 1
                    description: How many nodes may be in maintenance, or have had pods evicted and not be settled
                      yet. A percentage is of the nodes that have GPUs, rounded up.
                    maxLength: 4
                    minimum: 0
                    pattern: ^(100|[1-9]?[0-9])%$
                    x-kubernetes-int-or-string: true
                  paused:
                    default: false
                    description: Start no maintenance on any further node.
                    type: boolean
                  cooldownSeconds:
                    default: 600
                    description: A node with an unhealthy GPU counts for at least this long.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  podDeletion:
                    description: 'What the policy''s own evictions may destroy: those for `health.evictPods`, `nvidia.resetForMigMode`
                      and `kernelModule`.'
                    type: object
                    properties:
                      force:
                        default: false
                        description: Also evict pods that no controller would replace.
                        type: boolean
                      deleteEmptyDir:
                        default: false
                        description: Also evict pods that would lose an emptyDir on disk.
                        type: boolean
              validation:
                description: Tests of each node's GPUs from a pod.
                type: object
                properties:
                  enabled:
                    default: false
                    description: Validate each node when it is new, has rebooted, or has another driver or card.
                      It is always done after maintenance, and on request.
                    type: boolean
                  gate:
                    default: false
                    description: With `enabled`, taint a node with `gpuyard.dev/unvalidated` until it has passed.
                    type: boolean
                  image:
                    description: In place of the agent's. It must have gpuyard as its entrypoint.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  rdmaResource:
                    description: The extended resource that gives a pod the node's RDMA devices.
                    maxLength: 317
                    pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                    type: string
                  timeoutSeconds:
                    default: 300
                    description: For the pod.
                    maximum: 3600
                    minimum: 1
                    type: integer
              runtime:
                description: The nodes' container runtimes.
                type: object
                x-kubernetes-validations:
                - fieldPath: .setAsDefault
                  message: needs toolkitImage
                  rule: '!self.setAsDefault || self.?toolkitImage.orValue('''') != '''''
                - fieldPath: .legacyHook
                  message: needs toolkitImage
                  rule: '!self.legacyHook || self.?toolkitImage.orValue('''') != '''''
                properties:
                  configure:
                    description: Turn CDI on in those of these that run on a GPU node. Unset only checks it.
                    items:
                      enum:
                      - containerd
                      - crio
                      - docker
                      type: string
                    maxItems: 3
                    type: array
                    x-kubernetes-list-type: set
                  nodeSelector:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                      type: string
                    description: Only on these nodes.
                    maxProperties: 32
                    type: object
                    x-kubernetes-validations:
                    - message: every key must be a valid label key
                      rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                  toolkitImage:
                    description: NVIDIA's container toolkit. With it, the runtimes get the handlers and RuntimeClasses
                      `nvidia`, `nvidia-cdi` and `nvidia-legacy`.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  toolkitDir:
                    default: /usr/local/nvidia
                    description: It is installed in `toolkit` under this.
                    maxLength: 1024
                    pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                    type: string
                  setAsDefault:
                    default: false
                    description: Make `nvidia` the default handler.
                    type: boolean
                  legacyHook:
                    default: false
                    description: Give CRI-O the toolkit's prestart hook.
                    type: boolean
                  containerd:
                    type: object
                    properties:
                      config:
                        description: The file that is edited, if it is not the usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                      socket:
                        description: The same for its socket.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                  crio:
                    type: object
                    properties:
                      config:
                        description: The file that is edited, if it is not the usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                      socket:
                        description: The same for its socket.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                  docker:
                    type: object
                    properties:
                      config:
                        description: The file that is edited, if it is not the usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                      socket:
                        description: The same for its socket.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
              metrics:
                description: The agent's.
                type: object
                properties:
                  dcgmNames:
                    description: Serve `DCGM_FI_*` from the agent. Unset is on, unless the policy deploys DCGM Exporter
                      or the node's mode is `none`.
                    type: boolean
                  xpuNames:
                    description: The same for `hw_*` and XPU Manager.
                    type: boolean
              otlp:
                description: Where the agents push metrics and logs.
                type: object
                x-kubernetes-validations: &id009
                - message: set exactly one of http and grpc
                  rule: has(self.http) != has(self.grpc)
                properties:
                  http:
                    description: OTLP over HTTP.
                    required: &id010
                    - endpoint
                    type: object
                    x-kubernetes-validations: &id011
                    - fieldPath: .endpoint
                      message: must be an http:// or https:// URL with a host
                      rule: '!has(self.endpoint) || self.endpoint.matches(''^(?i)https?://[^/?#:]'') && isURL(self.endpoint)'
                    - fieldPath: .endpoint
                      message: must have a port from 1 to 65535, or none
                      rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*:(0+|[0-9]{6,}|[7-9][0-9]{4}|6[6-9][0-9]{3}|65[6-9][0-9]{2}|655[4-9][0-9]|6553[6-9])([/?#]|$)'')'
                    - fieldPath: .endpoint
                      message: must not hold a user name or password; put credentials in headers
                      rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*@'')'
                    - fieldPath: .tls
                      message: needs an https:// endpoint
                      rule: '!has(self.tls) || !self.endpoint.matches(''^(?i)http://'')'
                    - fieldPath: .headers
                      message: no name may be repeated, in any case
                      rule: '!has(self.headers) || self.headers.all(a, self.headers.exists_one(b, a.name.lowerAscii()
                        == b.name.lowerAscii()))'
                    properties:
                      endpoint:
                        description: The scheme decides whether TLS is used.
                        maxLength: 2048
                        type: string
                      headers:
                        description: Sent with every request.
                        items:
                          required: &id007
                          - name
                          - valueFrom
                          type: object
                          properties:
                            name:
                              description: An HTTP token.
                              maxLength: 256
                              pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                              type: string
                            valueFrom:
                              description: The Secret that holds the whole value.
                              required: *id006
                              type: object
                              properties:
                                name:
                                  description: In the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                                key:
                                  description: The key in its data.
                                  maxLength: 253
                                  pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                  type: string
                        maxItems: 16
                        type: array
                      tls:
                        description: For an `https://` endpoint.
                        type: object
                        x-kubernetes-validations: &id008
                        - fieldPath: .insecureSkipVerify
                          message: cannot be combined with ca
                          rule: '!has(self.ca) || !self.?insecureSkipVerify.orValue(false)'
                        properties:
                          ca:
                            description: A ConfigMap with the authorities to trust.
                            required: *id006
                            type: object
                            properties:
                              name:
                                description: In the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                              key:
                                description: The key in its data.
                                maxLength: 253
                                pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                type: string
                          clientCertSecret:
                            description: A Secret of type `kubernetes.io/tls`.
                            required: *id001
                            type: object
                            properties:
                              name:
                                description: In the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                          serverName:
                            description: Checked in place of the endpoint's host.
                            maxLength: 253
                            pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                            type: string
                          insecureSkipVerify:
                            description: Encrypt, but trust any server. Not for gRPC.
                            type: boolean
                  grpc:
                    description: OTLP over gRPC, with the same fields.
                    required: &id012
                    - endpoint
                    type: object
                    x-kubernetes-validations: &id013
                    - fieldPath: .endpoint
                      message: must be an http:// or https:// URL with a host
                      rule: '!has(self.endpoint) || self.endpoint.matches(''^(?i)https?://[^/?#:]'') && isURL(self.endpoint)'
                    - fieldPath: .endpoint
                      message: must have a port from 1 to 65535, or none
                      rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*:(0+|[0-9]{6,}|[7-9][0-9]{4}|6[6-9][0-9]{3}|65[6-9][0-9]{2}|655[4-9][0-9]|6553[6-9])([/?#]|$)'')'
                    - fieldPath: .endpoint
                      message: must not hold a user name or password; put credentials in headers
                      rule: '!has(self.endpoint) || !self.endpoint.matches(''^[^/]*//[^/?#]*@'')'
                    - fieldPath: .tls
                      message: needs an https:// endpoint
                      rule: '!has(self.tls) || !self.endpoint.matches(''^(?i)http://'')'
                    - fieldPath: .headers
                      message: no name may be repeated, in any case
                      rule: '!has(self.headers) || self.headers.all(a, self.headers.exists_one(b, a.name.lowerAscii()
                        == b.name.lowerAscii()))'
                    - fieldPath: .headers
                      message: for gRPC a name has only letters, digits and _.- and is not grpc-* or *-bin
                      rule: '!has(self.headers) || self.headers.all(h, h.name.matches(''^[0-9A-Za-z_.-]+$'') &&
                        !h.name.matches(''(?i)^grpc-|-bin$''))'
                    - fieldPath: .tls.insecureSkipVerify
                      message: gRPC always verifies the server; give its ca and serverName, or use http
                      rule: '!self.?tls.?insecureSkipVerify.orValue(false)'
                    properties:
                      endpoint:
                        description: The scheme decides whether TLS is used.
                        maxLength: 2048
                        type: string
                      headers:
                        description: Sent with every request.
                        items:
                          required: *id007
                          type: object
                          properties:
                            name:
                              description: An HTTP token.
                              maxLength: 256
                              pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                              type: string
                            valueFrom:
                              description: The Secret that holds the whole value.
                              required: *id006
                              type: object
                              properties:
                                name:
                                  description: In the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                                key:
                                  description: The key in its data.
                                  maxLength: 253
                                  pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                  type: string
                        maxItems: 16
                        type: array
                      tls:
                        description: For an `https://` endpoint.
                        type: object
                        x-kubernetes-validations: *id008
                        properties:
                          ca:
                            description: A ConfigMap with the authorities to trust.
                            required: *id006
                            type: object
                            properties:
                              name:
                                description: In the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                              key:
                                description: The key in its data.
                                maxLength: 253
                                pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                type: string
                          clientCertSecret:
                            description: A Secret of type `kubernetes.io/tls`.
                            required: *id001
                            type: object
                            properties:
                              name:
                                description: In the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                          serverName:
                            description: Checked in place of the endpoint's host.
                            maxLength: 253
                            pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                            type: string
                          insecureSkipVerify:
                            description: Encrypt, but trust any server. Not for gRPC.
                            type: boolean
              dcgmExporter:
                description: NVIDIA's DCGM Exporter.
                type: object
                properties:
                  image:
                    description: It is deployed if this is set and `resourceMonitoring` is on.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  restartOnDeviceRecovery:
                    default: OnRecoveredDevice
                    description: In `dra` mode, restart its pod for a usable GPU that it was started without. `Always`
                      also does for one that it has, and that went and came back.
                    enum:
                    - OnRecoveredDevice
                    - Always
                    - Disabled
                    type: string
                  affinity:
                    description: A core/v1 Affinity for its pods, which run only where the agent does.
                    type: object
                    properties:
                      nodeAffinity:
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            required: *id004
                            type: object
                            properties:
                              nodeSelectorTerms:
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                maxItems: 32
                                minItems: 1
                                type: array
                          preferredDuringSchedulingIgnoredDuringExecution:
                            items:
                              required: *id005
                              type: object
                              properties:
                                weight:
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                            maxItems: 32
                            type: array
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  configMapOverride:
                    description: A ConfigMap whose `metrics.csv` lists the fields to collect.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
              xpu:
                description: Intel's XPU Manager.
                type: object
                properties:
                  image:
                    description: It is deployed if this is set and `resourceMonitoring` is on.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  restartOnDeviceRecovery:
                    default: OnRecoveredDevice
                    description: In `dra` mode, restart its pod for a usable GPU that it was started without. `Always`
                      also does for one that it has, and that went and came back.
                    enum:
                    - OnRecoveredDevice
                    - Always
                    - Disabled
                    type: string
                  affinity:
                    description: A core/v1 Affinity for its pods, which run only where the agent does.
                    type: object
                    properties:
                      nodeAffinity:
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            required: *id004
                            type: object
                            properties:
                              nodeSelectorTerms:
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                maxItems: 32
                                minItems: 1
                                type: array
                          preferredDuringSchedulingIgnoredDuringExecution:
                            items:
                              required: *id005
                              type: object
                              properties:
                                weight:
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            enum: *id003
                                            type: string
                                          values:
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                            maxItems: 32
                            type: array
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  logLevel:
                    default: 2
                    description: From errors only to debug.
                    maximum: 3
                    minimum: 0
                    type: integer
                  monitoringResource:
                    default: monitoring
                    description: What its pod requests in `dp` mode.
                    enum:
                    - monitoring
                    - i915_monitoring
                    - xe_monitoring
                    type: string
                  configMapOverride:
                    description: A ConfigMap with its `config.yaml`.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
                  otlp:
                    description: As `spec.otlp`, but only with `resourceMonitoring`. It needs no `image`.
                    type: object
                    x-kubernetes-validations: *id009
                    properties:
                      http:
                        description: OTLP over HTTP.
                        required: *id010
                        type: object
                        x-kubernetes-validations: *id011
                        properties:
                          endpoint:
                            description: The scheme decides whether TLS is used.
                            maxLength: 2048
                            type: string
                          headers:
                            description: Sent with every request.
                            items:
                              required: *id007
                              type: object
                              properties:
                                name:
                                  description: An HTTP token.
                                  maxLength: 256
                                  pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                                  type: string
                                valueFrom:
                                  description: The Secret that holds the whole value.
                                  required: *id006
                                  type: object
                                  properties:
                                    name:
                                      description: In the controller's namespace.
                                      maxLength: 253
                                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                      type: string
                                    key:
                                      description: The key in its data.
                                      maxLength: 253
                                      pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                      type: string
                            maxItems: 16
                            type: array
                          tls:
                            description: For an `https://` endpoint.
                            type: object
                            x-kubernetes-validations: *id008
                            properties:
                              ca:
                                description: A ConfigMap with the authorities to trust.
                                required: *id006
                                type: object
                                properties:
                                  name:
                                    description: In the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                                  key:
                                    description: The key in its data.
                                    maxLength: 253
                                    pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                    type: string
                              clientCertSecret:
                                description: A Secret of type `kubernetes.io/tls`.
                                required: *id001
                                type: object
                                properties:
                                  name:
                                    description: In the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                              serverName:
                                description: Checked in place of the endpoint's host.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                                type: string
                              insecureSkipVerify:
                                description: Encrypt, but trust any server. Not for gRPC.
                                type: boolean
                      grpc:
                        description: OTLP over gRPC, with the same fields.
                        required: *id012
                        type: object
                        x-kubernetes-validations: *id013
                        properties:
                          endpoint:
                            description: The scheme decides whether TLS is used.
                            maxLength: 2048
                            type: string
                          headers:
                            description: Sent with every request.
                            items:
                              required: *id007
                              type: object
                              properties:
                                name:
                                  description: An HTTP token.
                                  maxLength: 256
                                  pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                                  type: string
                                valueFrom:
                                  description: The Secret that holds the whole value.
                                  required: *id006
                                  type: object
                                  properties:
                                    name:
                                      description: In the controller's namespace.
                                      maxLength: 253
                                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                      type: string
                                    key:
                                      description: The key in its data.
                                      maxLength: 253
                                      pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                      type: string
                            maxItems: 16
                            type: array
                          tls:
                            description: For an `https://` endpoint.
                            type: object
                            x-kubernetes-validations: *id008
                            properties:
                              ca:
                                description: A ConfigMap with the authorities to trust.
                                required: *id006
                                type: object
                                properties:
                                  name:
                                    description: In the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                                  key:
                                    description: The key in its data.
                                    maxLength: 253
                                    pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                    type: string
                              clientCertSecret:
                                description: A Secret of type `kubernetes.io/tls`.
                                required: *id001
                                type: object
                                properties:
                                  name:
                                    description: In the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                              serverName:
                                description: Checked in place of the endpoint's host.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                                type: string
                              insecureSkipVerify:
                                description: Encrypt, but trust any server. Not for gRPC.
                                type: boolean
              kernelModule:
                description: An out-of-tree Intel driver.
                required:
                - kernelMappings
                type: object
                x-kubernetes-validations:
                - fieldPath: .modulesLoadingOrder
                  message: must name at least two modules, and moduleName first
                  rule: size(self.?modulesLoadingOrder.orValue([])) == 0 || size(self.modulesLoadingOrder) > 1 &&
                    self.modulesLoadingOrder[0] == self.moduleName
                properties:
                  moduleName:
                    default: xe
                    description: The module to load.
                    maxLength: 253
                    type: string
                  kernelMappings:
                    description: Which image serves which kernels.
                    items:
                      required:
                      - regexp
                      type: object
                      x-kubernetes-validations:
                      - message: set containerImage, build or both
                        rule: self.?containerImage.orValue('') != '' || has(self.build)
                      properties:
                        regexp:
                          description: The kernel versions that this is for.
                          maxLength: 1024
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be an RE2 expression
                            rule: '''''.matches(self) in [true, false]'
                        containerImage:
                          description: With a tag or digest. It may hold `$VARIABLE` or `${VARIABLE}`.
                          maxLength: 512
                          pattern: ^(((([A-Za-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+([.-]+([A-Za-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+(([._]|__|-+)([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+)*(/([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+(([._]|__|-+)([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+)*)*(:([A-Za-z0-9_]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})([A-Za-z0-9_.-]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\}){0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})|)$
                          type: string
                        build:
                          description: How to build the image in the cluster.
                          required:
                          - dockerfileConfigMap
                          type: object
                          properties:
                            dockerfileConfigMap:
                              description: With the key `dockerfile`.
                              required: *id001
                              type: object
                              properties:
                                name:
                                  description: In the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                            buildArgs:
                              description: For the Dockerfile.
                              items:
                                required:
                                - name
                                - value
                                type: object
                                properties:
                                  name:
                                    maxLength: 253
                                    type: string
                                  value:
                                    maxLength: 4096
                                    type: string
                              maxItems: 64
                              type: array
                            secrets:
                              description: For the build, not for the registry.
                              items:
                                required: *id001
                                type: object
                                properties:
                                  name:
                                    description: In the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                              maxItems: 16
                              type: array
                        inTreeModulesToRemove:
                          description: Unloaded first.
                          items:
                            maxLength: 253
                            type: string
                          maxItems: 32
                          type: array
                        registryTLS:
                          description: For this mapping's registry.
                          type: object
                          properties:
                            insecure:
                              description: Use plain HTTP.
                              type: boolean
                            insecureSkipTLSVerify:
                              description: Trust any certificate.
                              type: boolean
                    maxItems: 64
                    minItems: 1
                    type: array
                  modulesLoadingOrder:
                    description: The module, then those that it needs.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 32
                    type: array
                    x-kubernetes-list-type: set
                  firmwarePath:
                    description: A folder in the image.
                    maxLength: 1024
                    type: string
                  registryTLS:
                    description: For every mapping's registry.
                    type: object
                    properties:
                      insecure:
                        description: Use plain HTTP.
                        type: boolean
                      insecureSkipTLSVerify:
                        description: Trust any certificate.
                        type: boolean
                  version:
                    description: With it, a node changes its driver only once it has this as `gpuyard.dev/kernel-module-version`.
                    maxLength: 63
                    pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                    type: string
                  timeoutSeconds:
                    default: 1800
                    description: For KMM to unload a node's old driver, and to build and load the new one. Then
                      the node fails.
                    maximum: 2592000
                    minimum: 1
                    type: integer
          status:
            type: object
            properties:
              observedGeneration:
                default: 0
                description: The generation of the spec that the rest describes.
                type: integer
              conditions:
                description: A list of meta/v1 Condition.
                items:
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      maxLength: 316
                      pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      maxLength: 1024
                      pattern: ^([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)$
                      type: string
                    message:
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      minimum: 0
                      type: integer
                    lastTransitionTime:
                      format: date-time
                      maxLength: 64
                      type: string
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              namespace:
                description: The controller's, where `kubectl gpu` finds it.
                maxLength: 253
                type: string
              image:
                description: That of a validation pod.
                maxLength: 1024
                type: string
              agents:
                description: The DaemonSet's counts.
                required:
                - desired
                - ready
                - updated
                type: object
                properties:
                  desired:
                    description: Nodes that should have an agent.
                    type: integer
                  ready:
                    description: Nodes with a ready one.
                    type: integer
                  updated:
                    description: Nodes with one that has the current settings.
                    type: integer
              draStatus:
                description: Ready and existing agents in `dra` mode, as `3/4`, or `N/A`.
                maxLength: 253
                type: string
              devicePluginStatus:
                description: The same for `dp` mode.
                maxLength: 253
                type: string
              kmmStatus:
                description: Nodes with and wanting `kernelModule`, as `3/4`, or `N/A` or `Removing`.
                maxLength: 253
                type: string
              gpus:
                description: How many are on offer, free or not.
                type: integer
              ignoredFields:
                description: The fields that are set and have no effect.
                items:
                  required:
                  - field
                  - reason
                  type: object
                  properties:
                    field:
                      description: Its path.
                      maxLength: 1024
                      type: string
                    reason:
                      description: Why it does nothing.
                      maxLength: 4096
                      type: string
                maxItems: 64
                type: array
              errors:
                description: The message of each condition that needs attention.
                items:
                  maxLength: 4096
                  type: string
                maxItems: 64
                type: array
            default:
              observedGeneration: 0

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
        description: Configures how gpuyard runs the cluster's GPUs. Only the oldest policy is in force.
        type: object
        required:
        - spec
        properties:
          spec:
            description: How gpuyard runs the cluster's GPUs.
            required:
            - resourceRegistration
            type: object
            x-kubernetes-validations:
            - fieldPath: .otlp
              message: cannot be combined with xpu.otlp
              rule: '!has(self.otlp) || !has(self.xpu) || !has(self.xpu.otlp)'
            properties:
              resourceRegistration:
                description: 'How nodes advertise their GPUs: through DRA (`dra`), through device plugins (`dp`),
                  or not at all (`none`), which is for running beside a vendor''s own stack. The node label `gpuyard.dev/mode`
                  overrides this for one node.'
                enum:
                - dra
                - dp
                - none
                type: string
              vendors:
                description: The vendors whose GPUs gpuyard manages. If this is unset, it manages all. Other vendors'
                  GPUs are left to their own stack.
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
                description: The labels that a node must have to run the agent. Labels that exist only while a GPU
                  driver is loaded are ignored.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: every key must be a valid label key
                  rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
              tolerations:
                description: A list of core/v1 Tolerations for the agent's pods. If this is unset, they tolerate
                  every taint. They always tolerate `NoExecute`, because evicted pods need the agent in order to
                  terminate.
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
                      description: The key of the taint to tolerate. An empty key, with the operator `Exists`, matches
                        every taint.
                      maxLength: 317
                      type: string
                    operator:
                      description: How the taint's value is compared with `value`. The default is `Equal`.
                      enum:
                      - ''
                      - Equal
                      - Exists
                      - Lt
                      - Gt
                      type: string
                    value:
                      description: The value of the taint to tolerate. It must be empty with the operator `Exists`.
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                      type: string
                    effect:
                      description: The effect of the taint to tolerate. An empty effect matches every effect.
                      enum:
                      - ''
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    tolerationSeconds:
                      description: How long a `NoExecute` taint is tolerated.
                      type: integer
                maxItems: 64
                type: array
              pullSecret:
                description: An image pull Secret for the agent and the other pods that the controller creates,
                  in addition to the chart's `imagePullSecrets`.
                required: &id001
                - name
                type: object
                properties:
                  name:
                    description: The name of the object, which must be in the controller's namespace.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
              logLevel:
                default: 2
                description: 'The agent''s log level: 0 is warnings, 1 and 2 are info, and 3 and 4 are debug. `dp.logLevel`
                  and `dra.logLevel` raise it if they are set higher than their defaults.'
                maximum: 4
                minimum: 0
                type: integer
              useNFDLabeling:
                default: false
                description: Create a NodeFeatureRule, and run the agent only on the nodes where Node Feature Discovery
                  finds a GPU on the PCI bus.
                type: boolean
              resourceMonitoring:
                default: false
                description: In `dp` mode, advertise the extended resources that give a monitoring pod every GPU.
                  `xpu` and `dcgmExporter` also need this to be on.
                type: boolean
              prometheusIntegration:
                default: false
                description: Create ServiceMonitors and alerts for the Prometheus Operator.
                type: boolean
              prometheus:
                description: Settings for the objects that `prometheusIntegration` creates.
                type: object
                properties:
                  labels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                      type: string
                    description: Extra labels for the Services, the ServiceMonitors and the PrometheusRule, such
                      as the `release` label by which kube-prometheus-stack selects them.
                    maxProperties: 32
                    type: object
                    x-kubernetes-validations:
                    - message: every key must be a valid label key
                      rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                  interval:
                    default: 30s
                    description: The time between two scrapes, such as `30s`.
                    maxLength: 16
                    pattern: ^[1-9][0-9]*[smh]$
                    type: string
                  alerts:
                    default: true
                    description: Also create a PrometheusRule with gpuyard's alerts.
                    type: boolean
                  runbookURL:
                    default: docs/runbook.md
                    description: The URL of your copy of the runbook. Each alert links to its own section of that
                      page.
                    maxLength: 512
                    pattern: ^[^{}# ]+$
                    type: string
              enableKueue:
                default: false
                description: Create the Kueue queues that `spec.kueue` lists.
                type: boolean
              kueue:
                description: The Kueue queues that `enableKueue` creates.
                type: object
                properties:
                  equalResources:
                    description: The ClusterQueues that get equal shares of the cluster's GPUs. If the GPUs do not
                      divide evenly, the earlier queues get the remainder.
                    items:
                      required:
                      - name
                      - localQueues
                      type: object
                      properties:
                        name:
                          description: The name of the ClusterQueue.
                          maxLength: 253
                          pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                          type: string
                        localQueues:
                          description: The LocalQueues that submit workloads to this ClusterQueue.
                          items:
                            required:
                            - name
                            - namespace
                            type: object
                            properties:
                              name:
                                description: The name of the LocalQueue, which a workload gives in its label `kueue.x-k8s.io/queue-name`.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                              namespace:
                                description: The namespace of the LocalQueue, which must already exist.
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
                description: Settings for node labels, pod annotations, the history of the GPUs, and the export
                  of their serial numbers.
                type: object
                properties:
                  clusterName:
                    description: The name of this cluster in exported records and in the history. If this is unset,
                      the UID of the namespace kube-system is used.
                    maxLength: 253
                    pattern: ^[^\x00-\x20][^\x00-\x1f]*$
                    type: string
                  nodeLabels:
                    default: true
                    description: Label each node with the number and the models of its GPUs.
                    type: boolean
                  rescanIntervalSeconds:
                    default: 5
                    description: How often the agent rescans its GPUs when the kernel has reported no change.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  podAnnotation:
                    description: The pod annotation from which tools such as NVIDIA's NVSentinel learn which GPUs
                      a pod has.
                    type: object
                    properties:
                      enabled:
                        default: true
                        description: Keep the annotation `dgxc.nvidia.com/devices`, which lists a pod's GPUs, on
                          every pod that has GPUs.
                        type: boolean
                      maxConsecutiveFailures:
                        default: 10
                        description: The number of consecutive 30-second periods in which annotating pods may fail
                          before the agent counts as failed.
                        maximum: 100000
                        minimum: 1
                        type: integer
                  metadataFile:
                    description: The file on each node from which tools such as NVIDIA's NVSentinel learn about
                      the node's GPUs.
                    type: object
                    properties:
                      enabled:
                        default: false
                        description: Write the file `gpu_metadata.json` on each node that has NVIDIA GPUs.
                        type: boolean
                      path:
                        default: /var/lib/nvsentinel/gpu_metadata.json
                        description: The path of the metadata file on the node.
                        maxLength: 512
                        pattern: ^(/[A-Za-z0-9_-][A-Za-z0-9_.-]*){2,}$
                        type: string
                  retentionDays:
                    default: 400
                    description: The number of days for which the history keeps a record after it has ended.
                    maximum: 36500
                    minimum: 1
                    type: integer
                  exporters:
                    description: The destinations to which records of the GPUs' serial numbers are exported.
                    items:
                      required:
                      - name
                      - type
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .http
                        message: must be set if, and only if, type is http
                        rule: has(self.http) == (self.type == 'http')
                      - fieldPath: .postgres
                        message: must be set if, and only if, type is postgres
                        rule: has(self.postgres) == (self.type == 'postgres')
                      - fieldPath: .s3
                        message: must be set if, and only if, type is s3
                        rule: has(self.s3) == (self.type == 's3')
                      properties:
                        name:
                          description: The name of the exporter. Its backlog of undelivered records is kept under
                            this name.
                          maxLength: 63
                          pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?)$
                          type: string
                        type:
                          description: The kind of destination. Every type except `stdout` needs the section of
                            the same name.
                          enum:
                          - stdout
                          - http
                          - postgres
                          - s3
                          type: string
                        http:
                          description: The HTTP endpoint that receives the records, for the type `http`.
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
                              description: The URL to which each batch of records is posted.
                              maxLength: 2048
                              type: string
                            timeoutSeconds:
                              default: 30
                              description: How long one request may take.
                              maximum: 600
                              minimum: 1
                              type: integer
                            token:
                              description: The key of a Secret that holds a bearer token for the endpoint.
                              required: &id006
                              - name
                              - key
                              type: object
                              properties:
                                name:
                                  description: The name of the object, which must be in the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                                key:
                                  description: The key in the object's data that holds the value.
                                  maxLength: 253
                                  pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                  type: string
                        postgres:
                          description: The PostgreSQL table that receives the records, for the type `postgres`.
                          required:
                          - credentials
                          - database
                          type: object
                          properties:
                            credentials:
                              description: A Secret with the keys `username` and `password`. It may also have `host`,
                                and the server's CA certificate as `ca.crt`.
                              required: *id001
                              type: object
                              properties:
                                name:
                                  description: The name of the object, which must be in the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                            host:
                              description: The host name of the PostgreSQL server, if the Secret does not have the
                                key `host`.
                              maxLength: 253
                              pattern: ^[A-Za-z0-9.:_-]+$
                              type: string
                            port:
                              default: 5432
                              description: The port of the PostgreSQL server.
                              maximum: 65535
                              minimum: 1
                              type: integer
                            database:
                              description: The name of the database.
                              maxLength: 63
                              minLength: 1
                              type: string
                            sslMode:
                              default: require
                              description: Whether the connection uses TLS and verifies the server. The values are
                                those of libpq's `sslmode`.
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
                              description: The name of the table that receives the records. It is not case-sensitive.
                              maxLength: 63
                              pattern: ^[a-zA-Z_][a-zA-Z0-9_]*$
                              type: string
                            autoMigrate:
                              default: false
                              description: Create the table and its indexes if they do not exist.
                              type: boolean
                        s3:
                          description: The S3 bucket that receives the records, for the type `s3`.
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
                              description: The name of the bucket, which must already exist.
                              maxLength: 255
                              pattern: ^[A-Za-z0-9._-]+$
                              type: string
                            prefix:
                              default: ''
                              description: The text with which each object's key starts.
                              maxLength: 512
                              type: string
                            region:
                              default: us-east-1
                              description: The region of the bucket.
                              maxLength: 63
                              pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                              type: string
                            partitionPattern:
                              default: year=%Y/month=%m/day=%d/hour=%H
                              description: The part of each object's key that follows the prefix. `%Y`, `%m`, `%d`
                                and `%H` are replaced by the year, month, day and hour.
                              maxLength: 256
                              type: string
                            endpoint:
                              description: The URL of an S3-compatible store. Leave it unset for Amazon S3.
                              maxLength: 2048
                              type: string
                            credentials:
                              description: A Secret with the keys `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
                                If this is unset, the cloud identity of the controller's pod is used.
                              required: *id001
                              type: object
                              properties:
                                name:
                                  description: The name of the object, which must be in the controller's namespace.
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
                    description: The number of hours after which a node is exported again although nothing has changed.
                      0 means never.
                    maximum: 8760
                    minimum: 0
                    type: integer
                  maxBacklog:
                    default: 1000000
                    description: The number of records that may wait for one exporter. Beyond that, the oldest records
                      are dropped and counted.
                    maximum: 10000000
                    minimum: 1
                    type: integer
              nvidia:
                description: Settings that apply only to NVIDIA GPUs.
                type: object
                x-kubernetes-validations:
                - fieldPath: .denyIDs
                  message: cannot be combined with allowIDs
                  rule: size(self.?allowIDs.orValue([])) == 0 || size(self.?denyIDs.orValue([])) == 0
                properties:
                  allowIDs:
                    description: Advertise only those of this vendor's GPUs that have one of these PCI device IDs,
                      such as `0x56c0`. This applies in every mode.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  denyIDs:
                    description: Do not advertise this vendor's GPUs that have one of these PCI device IDs. This
                      cannot be combined with `allowIDs`.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  allowMPS:
                    default: false
                    description: Let claims request NVIDIA's Multi-Process Service (MPS). The controller runs an
                      MPS daemon pod for each such claim. Turning this off stops no daemon that is already running.
                    type: boolean
                  migOnDemand:
                    default: false
                    description: In `dra` mode, advertise every possible MIG instance of the GPUs that no layout
                      selects, and create an instance when it is claimed. This needs the feature gate `DRAPartitionableDevices`.
                    type: boolean
                  migStrategy:
                    default: single
                    description: 'The extended resources of MIG instances: `single` for `nvidia.com/gpu`, `mixed`
                      for one resource for each profile, or `none`. A node''s device plugin config may choose another
                      strategy for that node.'
                    enum:
                    - none
                    - single
                    - mixed
                    type: string
                  resetForMigMode:
                    default: false
                    description: If the agent cannot reset an idle GPU to change its MIG mode, try again as a node
                      maintenance, which cordons the node and may evict that GPU's pods.
                    type: boolean
                  migConfigMap:
                    description: A ConfigMap whose key `config.yaml` defines more values for the node label `nvidia.com/mig.config`,
                      in the format of NVIDIA's mig-parted.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
                  devicePluginConfigMap:
                    description: A ConfigMap in gpuyard's namespace that has one config of NVIDIA's device plugin
                      under each key. A node follows the config that its label `nvidia.com/device-plugin.config`
                      names, for its time slicing and its MIG strategy, in `dp` and `dra` mode.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
                  defaultDevicePluginConfig:
                    description: The key in `devicePluginConfigMap` of the config for the nodes that do not have
                      the label `nvidia.com/device-plugin.config`. Without it, those nodes follow no config.
                    maxLength: 253
                    pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                    type: string
              dp:
                description: Settings under the names that Intel's operator uses for its device plugin. The device
                  ID filters and `byPathMode` apply only to Intel GPUs.
                type: object
                x-kubernetes-validations:
                - fieldPath: .denyIDs
                  message: cannot be combined with allowIDs
                  rule: size(self.?allowIDs.orValue([])) == 0 || size(self.?denyIDs.orValue([])) == 0
                properties:
                  allowIDs:
                    description: Advertise only those of this vendor's GPUs that have one of these PCI device IDs,
                      such as `0x56c0`. This applies in every mode.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  denyIDs:
                    description: Do not advertise this vendor's GPUs that have one of these PCI device IDs. This
                      cannot be combined with `allowIDs`.
                    items:
                      maxLength: 16
                      pattern: ^(0x[0-9a-f]{4})$
                      type: string
                    maxItems: 128
                    type: array
                  byPathMode:
                    default: single
                    description: 'What a container with Intel GPUs gets of `/dev/dri/by-path` in `dp` mode: the
                      entries of its own GPUs (`single`), the whole directory (`all`), or nothing (`none`).'
                    enum:
                    - single
                    - all
                    - none
                    type: string
                  logLevel:
                    default: 1
                    description: Raises the agent's log level above `spec.logLevel`, if it is set higher than its
                      default.
                    maximum: 4
                    minimum: 0
                    type: integer
                  affinity:
                    description: A core/v1 Affinity for the agent's pods. It applies when `resourceRegistration`
                      is `dp`.
                    type: object
                    properties:
                      nodeAffinity:
                        description: A core/v1 NodeAffinity for the pods.
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: The nodes on which the pods may run.
                            required: &id004
                            - nodeSelectorTerms
                            type: object
                            properties:
                              nodeSelectorTerms:
                                description: Node selector terms, of which a node must match at least one.
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: &id002
                                        - key
                                        - operator
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: &id003
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                            description: The nodes that the scheduler prefers for the pods.
                            items:
                              required: &id005
                              - weight
                              - preference
                              type: object
                              properties:
                                weight:
                                  description: How much a matching node is preferred, from 1 to 100.
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  description: The node selector term that a preferred node matches.
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                        description: A core/v1 PodAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        description: A core/v1 PodAntiAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  plugin:
                    description: The image of Intel's device plugin. It is ignored, because gpuyard's agent replaces
                      that plugin.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  levelzero:
                    description: The image of a sidecar that Intel no longer uses. It is ignored.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
              dra:
                description: Settings under the names that Intel's operator uses for its DRA driver. They apply
                  to every vendor's GPUs.
                type: object
                properties:
                  logLevel:
                    default: 0
                    description: Raises the agent's log level above `spec.logLevel`, if it is set higher than its
                      default.
                    maximum: 4
                    minimum: 0
                    type: integer
                  podHealthCheck:
                    default: true
                    description: Give the agent's pods a liveness probe, so that a stuck agent is restarted. This
                      applies in every mode.
                    type: boolean
                  affinity:
                    description: A core/v1 Affinity for the agent's pods. It applies when `resourceRegistration`
                      is `dra`.
                    type: object
                    properties:
                      nodeAffinity:
                        description: A core/v1 NodeAffinity for the pods.
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: The nodes on which the pods may run.
                            required: *id004
                            type: object
                            properties:
                              nodeSelectorTerms:
                                description: Node selector terms, of which a node must match at least one.
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                            description: The nodes that the scheduler prefers for the pods.
                            items:
                              required: *id005
                              type: object
                              properties:
                                weight:
                                  description: How much a matching node is preferred, from 1 to 100.
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  description: The node selector term that a preferred node matches.
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                        description: A core/v1 PodAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        description: A core/v1 PodAntiAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  manageBinding:
                    default: false
                    description: Let the agent bind a GPU to VFIO for a claim, and back to its host driver afterwards.
                      The agent then also rebinds a GPU that is `Orphaned`.
                    type: boolean
                  orphanAfterSeconds:
                    default: 600
                    description: How long a GPU may stay bound to VFIO with no claim before it counts as `Orphaned`.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                  image:
                    description: The image of Intel's DRA driver. It is ignored, because gpuyard's agent replaces
                      that driver.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
              health:
                description: When a GPU counts as unhealthy, and what happens then.
                type: object
                properties:
                  coreTemperatureThreshold:
                    default: 100
                    description: "The core temperature, in \xB0C, above which a GPU is unhealthy. The GPU's own\
                      \ limit applies if that is lower. The GPU recovers once it is 5 \xB0C below the limit."
                    maximum: 130
                    minimum: 1
                    type: integer
                  memoryTemperatureThreshold:
                    default: 100
                    description: "The memory temperature, in \xB0C, above which a GPU is unhealthy. The GPU's own\
                      \ limit applies if that is lower. The GPU recovers once its memory is 5 \xB0C below the limit."
                    maximum: 130
                    minimum: 1
                    type: integer
                  checkIntervalSeconds:
                    default: 5
                    description: How often the agent checks the health of its GPUs. Xid errors are noticed at once,
                      whatever this interval is.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  xids:
                    description: Overrides for the built-in table that says how each NVIDIA Xid error is treated.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .application
                      message: must not list an Xid that hardware also lists
                      rule: '!has(self.application) || !has(self.hardware) || self.application.all(xid, !(xid in
                        self.hardware))'
                    - fieldPath: .ignored
                      message: must not list an Xid that hardware also lists
                      rule: '!has(self.ignored) || !has(self.hardware) || self.ignored.all(xid, !(xid in self.hardware))'
                    - fieldPath: .ignored
                      message: must not list an Xid that application also lists
                      rule: '!has(self.ignored) || !has(self.application) || self.ignored.all(xid, !(xid in self.application))'
                    properties:
                      hardware:
                        description: Xid errors that take the GPU out of service.
                        items:
                          maximum: 999
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      application:
                        description: Xid errors that are recorded against the GPU's pods, and leave the GPU in service.
                        items:
                          maximum: 999
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      ignored:
                        description: Xid errors that are only counted in the metrics.
                        items:
                          maximum: 999
                          minimum: 1
                          type: integer
                        maxItems: 64
                        type: array
                      unknown:
                        description: How to treat an Xid error that is neither in these lists nor decided by the
                          built-in table. If this is unset, such an error only causes a warning.
                        enum:
                        - hardware
                        - application
                        - ignored
                        type: string
                  promoteWarnings:
                    description: The kinds of warning that count as faults, and so take a GPU out of service.
                    items:
                      enum:
                      - Xid
                      - ResetRequired
                      - DoubleBitECC
                      - RowRemapFailure
                      - NVLinkErrors
                      - CoreTemperature
                      - MemoryTemperature
                      - Wedged
                      - Survivability
                      - SXid
                      - InitFailed
                      - EngineHang
                      - DriverReset
                      - PCIeLinkDown
                      - PCIeFatalError
                      - PCIeErrors
                      - PCIeReplays
                      - PCIeLinkNarrow
                      - HardwareSlowdown
                      - PowerBrake
                      - RemapPending
                      - MemoryWorn
                      - NVLinkDown
                      - FabricUnhealthy
                      - FabricDegraded
                      - RDMAPortDown
                      - RDMAPortDegraded
                      - PreviousFault
                      - RepeatOffender
                      type: string
                    maxItems: 32
                    type: array
                  waitForFabric:
                    default: true
                    description: Do not advertise a GPU until it has joined its NVLink fabric. Turn this off for
                      the shared NVSwitch mode.
                    type: boolean
                  deviceTaints:
                    default: true
                    description: Keep an unhealthy or cordoned GPU in its ResourceSlice with a taint, where the
                      cluster supports that, and do not remove it. Turn this off if the API server has the feature
                      gate `DRADeviceTaints` and the scheduler does not.
                    type: boolean
                  evictPods:
                    default: false
                    description: Evict the pods that use an unhealthy GPU, as far as the budget in `spec.disruption`
                      allows.
                    type: boolean
                  repeatOffenders:
                    description: When a card that fails again and again is kept out of service.
                    type: object
                    properties:
                      enabled:
                        default: true
                        description: Keep a card that fails again and again out of service, until a person clears
                          it. If this is off, incidents are still recorded, and a fault still follows its card.
                        type: boolean
                      sameErrorIncidents:
                        default: 3
                        description: A card is a repeat offender once it has had this many incidents with the same
                          error within `sameErrorDays`.
                        maximum: 16
                        minimum: 2
                        type: integer
                      sameErrorDays:
                        default: 3
                        description: The number of days within which `sameErrorIncidents` make a card a repeat offender.
                        maximum: 90
                        minimum: 1
                        type: integer
                      anyErrorIncidents:
                        default: 5
                        description: A card is a repeat offender once it has had this many incidents of any kind
                          within `anyErrorDays`.
                        maximum: 16
                        minimum: 2
                        type: integer
                      anyErrorDays:
                        default: 30
                        description: The number of days within which `anyErrorIncidents` make a card a repeat offender.
                        maximum: 90
                        minimum: 1
                        type: integer
                      workloadCards:
                        default: 3
                        description: A workload is blamed, in place of the cards, once it has had the same error
                          on this many cards within a day. They must also be at least 1% of the workload's GPUs.
                        maximum: 1000
                        minimum: 2
                        type: integer
                  remediation:
                    description: 'Repairs faulty GPUs: it drains, resets and reboots, and at last marks a card for
                      replacement.'
                    type: object
                    properties:
                      mode:
                        default: 'off'
                        description: With `auto`, the controller repairs faulty GPUs by itself. With `approve`,
                          each step waits for `kubectl gpu remediation approve`. With `off`, it repairs nothing;
                          YAML reads a bare `off` as `false`, which means the same.
                        enum:
                        - 'off'
                        - approve
                        - auto
                        - false
                        x-kubernetes-preserve-unknown-fields: true
                      allowReboot:
                        default: false
                        description: Let a remediation drain and reboot a node. If this is off, a GPU that needs
                          a reboot waits for a person to reboot its node.
                        type: boolean
                      settleSeconds:
                        default: 60
                        description: How long a fault has to end after a reset or a reboot, before the next step
                          is taken.
                        maximum: 600
                        minimum: 1
                        type: integer
                      xpuSmiImage:
                        description: An image that has xpu-smi, with which Intel GPUs are reset. Without it, they
                          start at the reboot.
                        maxLength: 512
                        pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                        type: string
                      circuitBreaker:
                        description: Stops remediation when too much of the fleet fails at once.
                        type: object
                        properties:
                          maxFailingNodes:
                            default: 10%
                            description: If GPUs fail on more nodes than this within `windowSeconds`, no further
                              step starts until a person runs `kubectl gpu remediation resume`. A percentage is
                              of the nodes that have GPUs, rounded up. One node alone never opens the circuit breaker.
                            maxLength: 4
                            minimum: 0
                            pattern: ^(100|[1-9]?[0-9])%$
                            x-kubernetes-int-or-string: true
                          windowSeconds:
                            default: 600
                            description: The time within which failures count together for `maxFailingNodes`.
                            maximum: 86400
                            minimum: 1
                            type: integer
              disruption:
                description: The one disruption budget that node maintenance and automatic evictions share.
                type: object
                properties:
                  maxUnavailable:
                    default: 1
                    description: The number of nodes that may be disrupted at the same time. A node counts while
                      it is in maintenance, and after an eviction until it has settled. A percentage is of the nodes
                      that have GPUs, rounded up.
                    maxLength: 4
                    minimum: 0
                    pattern: ^(100|[1-9]?[0-9])%$
                    x-kubernetes-int-or-string: true
                  paused:
                    default: false
                    description: Start maintenance on no further node. Maintenance that has already started goes
                      on.
                    type: boolean
                  cooldownSeconds:
                    default: 600
                    description: The least time for which a node counts against `maxUnavailable` after pods were
                      evicted from an unhealthy GPU on it.
                    maximum: 86400
                    minimum: 0
                    type: integer
                  podDeletion:
                    description: Which pods may be evicted by the policy's own evictions, which are those for `health.evictPods`,
                      `nvidia.resetForMigMode` and `kernelModule`.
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
                description: Settings for the pod that tests each node's GPUs.
                type: object
                properties:
                  enabled:
                    default: false
                    description: Validate a node when it is new, has rebooted, or has another driver or GPU. A node
                      is always validated after maintenance and on request, even if this is off.
                    type: boolean
                  gate:
                    default: false
                    description: Taint a node with `gpuyard.dev/unvalidated` until it has passed validation. This
                      needs `enabled`.
                    type: boolean
                  image:
                    description: The image of the validation pod, in place of the agent's. Its entrypoint must be
                      gpuyard.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  rdmaResource:
                    description: The extended resource through which the validation pod gets the node's RDMA devices.
                    maxLength: 317
                    pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                    type: string
                  timeoutSeconds:
                    default: 300
                    description: How long each container of a validation pod may take to start, and the built-in
                      stages to run.
                    maximum: 3600
                    minimum: 1
                    type: integer
                  stages:
                    description: Your own tests, which run in this order after the built-in stages. Each passes
                      if it exits with 0.
                    items:
                      required:
                      - name
                      - image
                      type: object
                      properties:
                        name:
                          description: The stage's name in the Node's condition and in the metrics.
                          maxLength: 40
                          pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                          type: string
                          x-kubernetes-validations:
                          - message: must not be the name of a built-in stage
                            rule: '!(self in [''driver'', ''injection'', ''cuda'', ''peer-to-peer'', ''rdma'', ''device-query''])'
                        image:
                          description: The image that has the test. It runs as the user 65532, with no privilege
                            and no API token.
                          maxLength: 512
                          pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?)$
                          type: string
                        command:
                          description: The command to run, in place of the image's entrypoint.
                          items:
                            maxLength: 4096
                            type: string
                          maxItems: 32
                          type: array
                        args:
                          description: The command's arguments.
                          items:
                            maxLength: 4096
                            type: string
                          maxItems: 64
                          type: array
                        env:
                          description: The command's environment variables.
                          items:
                            required:
                            - name
                            type: object
                            properties:
                              name:
                                description: The name of the environment variable.
                                maxLength: 253
                                pattern: ^[A-Za-z_][A-Za-z0-9_.-]*$
                                type: string
                              value:
                                default: ''
                                description: The value of the environment variable.
                                maxLength: 4096
                                type: string
                          maxItems: 32
                          type: array
                          x-kubernetes-list-map-keys:
                          - name
                          x-kubernetes-list-type: map
                        timeoutSeconds:
                          default: 300
                          description: How long the command may run before the stage fails.
                          maximum: 3600
                          minimum: 1
                          type: integer
                        vendor:
                          description: The vendor whose GPUs the stage tests. By default, it gets the GPUs of every
                            vendor.
                          enum:
                          - nvidia
                          - intel
                          type: string
                    maxItems: 4
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
              runtime:
                description: Whether and how gpuyard configures the nodes' container runtimes.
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
                    description: The container runtimes in which gpuyard turns CDI on, on the GPU nodes that run
                      them. If this is unset, gpuyard only checks that CDI is on.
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
                    description: Configure the container runtimes only on the nodes that have these labels.
                    maxProperties: 32
                    type: object
                    x-kubernetes-validations:
                    - message: every key must be a valid label key
                      rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                  runtimeClasses:
                    description: The RuntimeClasses that gpuyard creates where they are absent, so that pods which
                      name them run with no container toolkit. Their handler is `runc` or `crun`. Leave a name out
                      to create that class yourself.
                    items:
                      maxLength: 253
                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                      type: string
                    maxItems: 16
                    type: array
                    x-kubernetes-list-type: set
                  toolkitImage:
                    description: The image of NVIDIA's container toolkit. If this is set, the runtimes get the handlers
                      `nvidia`, `nvidia-cdi` and `nvidia-legacy`, and the RuntimeClasses of those names lead to
                      them.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  toolkitDir:
                    default: /usr/local/nvidia
                    description: The directory on the node in whose subdirectory `toolkit` the container toolkit
                      is installed.
                    maxLength: 1024
                    pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                    type: string
                  setAsDefault:
                    default: false
                    description: Make `nvidia` the container runtime's default handler. This needs `toolkitImage`.
                    type: boolean
                  legacyHook:
                    default: false
                    description: Install the container toolkit's prestart hook for CRI-O. This needs `toolkitImage`.
                    type: boolean
                  containerd:
                    description: Where containerd's configuration file and socket are on the nodes.
                    type: object
                    properties:
                      config:
                        description: The path on the node of the runtime's configuration file, if it is not the
                          usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                      socket:
                        description: The path on the node of the runtime's socket, if it is not the usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                  crio:
                    description: Where CRI-O's configuration file and socket are on the nodes.
                    type: object
                    properties:
                      config:
                        description: The path on the node of the runtime's configuration file, if it is not the
                          usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                      socket:
                        description: The path on the node of the runtime's socket, if it is not the usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                  docker:
                    description: Where Docker's configuration file and socket are on the nodes.
                    type: object
                    properties:
                      config:
                        description: The path on the node of the runtime's configuration file, if it is not the
                          usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
                      socket:
                        description: The path on the node of the runtime's socket, if it is not the usual one.
                        maxLength: 1024
                        pattern: ^((/[A-Za-z0-9_][A-Za-z0-9_.-]*)+)$
                        type: string
              metrics:
                description: Which vendors' metric names the agent serves in addition to its own.
                type: object
                properties:
                  dcgmNames:
                    description: Also serve NVIDIA GPUs' metrics from the agent under DCGM Exporter's names, `DCGM_FI_*`.
                      If this is unset they are served, unless the policy deploys DCGM Exporter or the node's mode
                      is `none`.
                    type: boolean
                  xpuNames:
                    description: Also serve Intel GPUs' metrics from the agent under XPU Manager's names, `hw_*`.
                      If this is unset they are served, unless the policy deploys XPU Manager or the node's mode
                      is `none`.
                    type: boolean
              otlp:
                description: The OpenTelemetry (OTLP) receiver to which the agents push metrics and logs.
                type: object
                x-kubernetes-validations: &id009
                - message: set exactly one of http and grpc
                  rule: has(self.http) != has(self.grpc)
                properties:
                  http:
                    description: Push with OTLP over HTTP. Set either this or `grpc`.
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
                        description: The URL of the OTLP receiver. TLS is used if its scheme is `https`.
                        maxLength: 2048
                        type: string
                      headers:
                        description: Headers that are sent with every request, such as one for authorization.
                        items:
                          required: &id007
                          - name
                          - valueFrom
                          type: object
                          properties:
                            name:
                              description: The name of the header, which must be a valid HTTP token.
                              maxLength: 256
                              pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                              type: string
                            valueFrom:
                              description: The key of a Secret that holds the header's whole value.
                              required: *id006
                              type: object
                              properties:
                                name:
                                  description: The name of the object, which must be in the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                                key:
                                  description: The key in the object's data that holds the value.
                                  maxLength: 253
                                  pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                  type: string
                        maxItems: 16
                        type: array
                      tls:
                        description: The TLS settings for an `https://` endpoint.
                        type: object
                        x-kubernetes-validations: &id008
                        - fieldPath: .insecureSkipVerify
                          message: cannot be combined with ca
                          rule: '!has(self.ca) || !self.?insecureSkipVerify.orValue(false)'
                        properties:
                          ca:
                            description: The key of a ConfigMap that holds the certificate authorities to trust,
                              in PEM.
                            required: *id006
                            type: object
                            properties:
                              name:
                                description: The name of the object, which must be in the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                              key:
                                description: The key in the object's data that holds the value.
                                maxLength: 253
                                pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                type: string
                          clientCertSecret:
                            description: A Secret of type `kubernetes.io/tls` that holds the client certificate
                              and its key.
                            required: *id001
                            type: object
                            properties:
                              name:
                                description: The name of the object, which must be in the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                          serverName:
                            description: The name that the server's certificate must have, in place of the endpoint's
                              host.
                            maxLength: 253
                            pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                            type: string
                          insecureSkipVerify:
                            description: Encrypt the connection, but do not verify the server's certificate. This
                              is not available for gRPC.
                            type: boolean
                  grpc:
                    description: Push with OTLP over gRPC. It has the same fields as `http`. Set either this or
                      `http`.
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
                        description: The URL of the OTLP receiver. TLS is used if its scheme is `https`.
                        maxLength: 2048
                        type: string
                      headers:
                        description: Headers that are sent with every request, such as one for authorization.
                        items:
                          required: *id007
                          type: object
                          properties:
                            name:
                              description: The name of the header, which must be a valid HTTP token.
                              maxLength: 256
                              pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                              type: string
                            valueFrom:
                              description: The key of a Secret that holds the header's whole value.
                              required: *id006
                              type: object
                              properties:
                                name:
                                  description: The name of the object, which must be in the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                                key:
                                  description: The key in the object's data that holds the value.
                                  maxLength: 253
                                  pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                  type: string
                        maxItems: 16
                        type: array
                      tls:
                        description: The TLS settings for an `https://` endpoint.
                        type: object
                        x-kubernetes-validations: *id008
                        properties:
                          ca:
                            description: The key of a ConfigMap that holds the certificate authorities to trust,
                              in PEM.
                            required: *id006
                            type: object
                            properties:
                              name:
                                description: The name of the object, which must be in the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                              key:
                                description: The key in the object's data that holds the value.
                                maxLength: 253
                                pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                type: string
                          clientCertSecret:
                            description: A Secret of type `kubernetes.io/tls` that holds the client certificate
                              and its key.
                            required: *id001
                            type: object
                            properties:
                              name:
                                description: The name of the object, which must be in the controller's namespace.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                type: string
                          serverName:
                            description: The name that the server's certificate must have, in place of the endpoint's
                              host.
                            maxLength: 253
                            pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                            type: string
                          insecureSkipVerify:
                            description: Encrypt the connection, but do not verify the server's certificate. This
                              is not available for gRPC.
                            type: boolean
              dcgmExporter:
                description: Settings for deploying NVIDIA's DCGM Exporter.
                type: object
                properties:
                  image:
                    description: The exporter's image. The exporter is deployed if this is set and `resourceMonitoring`
                      is on.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  restartOnDeviceRecovery:
                    default: OnRecoveredDevice
                    description: When to restart the exporter's pod in `dra` mode. `OnRecoveredDevice` restarts
                      it when a GPU that it was started without becomes usable. `Always` also restarts it when a
                      GPU that it already has goes away and comes back.
                    enum:
                    - OnRecoveredDevice
                    - Always
                    - Disabled
                    type: string
                  affinity:
                    description: A core/v1 Affinity for the exporter's pods. They run only on nodes that have an
                      agent.
                    type: object
                    properties:
                      nodeAffinity:
                        description: A core/v1 NodeAffinity for the pods.
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: The nodes on which the pods may run.
                            required: *id004
                            type: object
                            properties:
                              nodeSelectorTerms:
                                description: Node selector terms, of which a node must match at least one.
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                            description: The nodes that the scheduler prefers for the pods.
                            items:
                              required: *id005
                              type: object
                              properties:
                                weight:
                                  description: How much a matching node is preferred, from 1 to 100.
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  description: The node selector term that a preferred node matches.
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                        description: A core/v1 PodAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        description: A core/v1 PodAntiAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  configMapOverride:
                    description: A ConfigMap whose key `metrics.csv` lists the fields that DCGM Exporter collects.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
              xpu:
                description: Settings for deploying Intel's XPU Manager.
                type: object
                properties:
                  image:
                    description: The exporter's image. The exporter is deployed if this is set and `resourceMonitoring`
                      is on.
                    maxLength: 512
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  restartOnDeviceRecovery:
                    default: OnRecoveredDevice
                    description: When to restart the exporter's pod in `dra` mode. `OnRecoveredDevice` restarts
                      it when a GPU that it was started without becomes usable. `Always` also restarts it when a
                      GPU that it already has goes away and comes back.
                    enum:
                    - OnRecoveredDevice
                    - Always
                    - Disabled
                    type: string
                  affinity:
                    description: A core/v1 Affinity for the exporter's pods. They run only on nodes that have an
                      agent.
                    type: object
                    properties:
                      nodeAffinity:
                        description: A core/v1 NodeAffinity for the pods.
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            description: The nodes on which the pods may run.
                            required: *id004
                            type: object
                            properties:
                              nodeSelectorTerms:
                                description: Node selector terms, of which a node must match at least one.
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                            description: The nodes that the scheduler prefers for the pods.
                            items:
                              required: *id005
                              type: object
                              properties:
                                weight:
                                  description: How much a matching node is preferred, from 1 to 100.
                                  maximum: 100
                                  minimum: 1
                                  type: integer
                                preference:
                                  description: The node selector term that a preferred node matches.
                                  type: object
                                  properties:
                                    matchExpressions:
                                      description: Requirements that a node's labels must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
                                            items:
                                              maxLength: 253
                                              type: string
                                            maxItems: 1024
                                            type: array
                                      maxItems: 32
                                      type: array
                                    matchFields:
                                      description: Requirements that a node's fields must all meet.
                                      items:
                                        required: *id002
                                        type: object
                                        properties:
                                          key:
                                            description: The node label or field to compare.
                                            maxLength: 317
                                            pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                                            type: string
                                          operator:
                                            description: How the label or field is compared with `values`.
                                            enum: *id003
                                            type: string
                                          values:
                                            description: The values to compare the label or field with.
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
                        description: A core/v1 PodAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      podAntiAffinity:
                        description: A core/v1 PodAntiAffinity, which is passed to the pods unchanged.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  configMapOverride:
                    description: A ConfigMap whose key `config.yaml` replaces XPU Manager's generated configuration.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                    type: string
                  logLevel:
                    default: 2
                    description: 'XPU Manager''s log level: 0 is errors, 1 warnings, 2 info and 3 debug.'
                    maximum: 3
                    minimum: 0
                    type: integer
                  monitoringResource:
                    default: monitoring
                    description: The extended resource through which XPU Manager's pod gets the GPUs in `dp` mode.
                    enum:
                    - monitoring
                    - i915_monitoring
                    - xe_monitoring
                    type: string
                  otlp:
                    description: Where telemetry is pushed, for policies that were written for Intel's operator.
                      It has the fields and the effect of `spec.otlp`, but only while `resourceMonitoring` is on.
                      It needs no `image`.
                    type: object
                    x-kubernetes-validations: *id009
                    properties:
                      http:
                        description: Push with OTLP over HTTP. Set either this or `grpc`.
                        required: *id010
                        type: object
                        x-kubernetes-validations: *id011
                        properties:
                          endpoint:
                            description: The URL of the OTLP receiver. TLS is used if its scheme is `https`.
                            maxLength: 2048
                            type: string
                          headers:
                            description: Headers that are sent with every request, such as one for authorization.
                            items:
                              required: *id007
                              type: object
                              properties:
                                name:
                                  description: The name of the header, which must be a valid HTTP token.
                                  maxLength: 256
                                  pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                                  type: string
                                valueFrom:
                                  description: The key of a Secret that holds the header's whole value.
                                  required: *id006
                                  type: object
                                  properties:
                                    name:
                                      description: The name of the object, which must be in the controller's namespace.
                                      maxLength: 253
                                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                      type: string
                                    key:
                                      description: The key in the object's data that holds the value.
                                      maxLength: 253
                                      pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                      type: string
                            maxItems: 16
                            type: array
                          tls:
                            description: The TLS settings for an `https://` endpoint.
                            type: object
                            x-kubernetes-validations: *id008
                            properties:
                              ca:
                                description: The key of a ConfigMap that holds the certificate authorities to trust,
                                  in PEM.
                                required: *id006
                                type: object
                                properties:
                                  name:
                                    description: The name of the object, which must be in the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                                  key:
                                    description: The key in the object's data that holds the value.
                                    maxLength: 253
                                    pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                    type: string
                              clientCertSecret:
                                description: A Secret of type `kubernetes.io/tls` that holds the client certificate
                                  and its key.
                                required: *id001
                                type: object
                                properties:
                                  name:
                                    description: The name of the object, which must be in the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                              serverName:
                                description: The name that the server's certificate must have, in place of the endpoint's
                                  host.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                                type: string
                              insecureSkipVerify:
                                description: Encrypt the connection, but do not verify the server's certificate.
                                  This is not available for gRPC.
                                type: boolean
                      grpc:
                        description: Push with OTLP over gRPC. It has the same fields as `http`. Set either this
                          or `http`.
                        required: *id012
                        type: object
                        x-kubernetes-validations: *id013
                        properties:
                          endpoint:
                            description: The URL of the OTLP receiver. TLS is used if its scheme is `https`.
                            maxLength: 2048
                            type: string
                          headers:
                            description: Headers that are sent with every request, such as one for authorization.
                            items:
                              required: *id007
                              type: object
                              properties:
                                name:
                                  description: The name of the header, which must be a valid HTTP token.
                                  maxLength: 256
                                  pattern: ^[!#$%&'*+.^_`|~0-9A-Za-z-]+$
                                  type: string
                                valueFrom:
                                  description: The key of a Secret that holds the header's whole value.
                                  required: *id006
                                  type: object
                                  properties:
                                    name:
                                      description: The name of the object, which must be in the controller's namespace.
                                      maxLength: 253
                                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                      type: string
                                    key:
                                      description: The key in the object's data that holds the value.
                                      maxLength: 253
                                      pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                      type: string
                            maxItems: 16
                            type: array
                          tls:
                            description: The TLS settings for an `https://` endpoint.
                            type: object
                            x-kubernetes-validations: *id008
                            properties:
                              ca:
                                description: The key of a ConfigMap that holds the certificate authorities to trust,
                                  in PEM.
                                required: *id006
                                type: object
                                properties:
                                  name:
                                    description: The name of the object, which must be in the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                                  key:
                                    description: The key in the object's data that holds the value.
                                    maxLength: 253
                                    pattern: ^([.]?[A-Za-z0-9_-][A-Za-z0-9_.-]*)$
                                    type: string
                              clientCertSecret:
                                description: A Secret of type `kubernetes.io/tls` that holds the client certificate
                                  and its key.
                                required: *id001
                                type: object
                                properties:
                                  name:
                                    description: The name of the object, which must be in the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                              serverName:
                                description: The name that the server's certificate must have, in place of the endpoint's
                                  host.
                                maxLength: 253
                                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                                type: string
                              insecureSkipVerify:
                                description: Encrypt the connection, but do not verify the server's certificate.
                                  This is not available for gRPC.
                                type: boolean
              kernelModule:
                description: An out-of-tree Intel GPU driver, which Kernel Module Management (KMM) loads on the
                  nodes.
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
                    description: The name of the kernel module to load.
                    maxLength: 253
                    type: string
                  kernelMappings:
                    description: Which image provides the module for which kernel versions.
                    items:
                      required:
                      - regexp
                      type: object
                      x-kubernetes-validations:
                      - message: set containerImage, build or both
                        rule: self.?containerImage.orValue('') != '' || has(self.build)
                      properties:
                        regexp:
                          description: An RE2 regular expression for the kernel versions that this mapping applies
                            to.
                          maxLength: 1024
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - message: must be an RE2 expression
                            rule: '''''.matches(self) in [true, false]'
                        containerImage:
                          description: The image that holds the module, with a tag or a digest. It may contain variables
                            of Kernel Module Management, as `$VARIABLE` or `${VARIABLE}`.
                          maxLength: 512
                          pattern: ^(((([A-Za-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+([.-]+([A-Za-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+(([._]|__|-+)([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+)*(/([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+(([._]|__|-+)([a-z0-9]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})+)*)*(:([A-Za-z0-9_]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\})([A-Za-z0-9_.-]|\$[A-Za-z_]+|\$\{[A-Za-z_]+\}){0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})|)$
                          type: string
                        build:
                          description: How Kernel Module Management builds the module's image in the cluster.
                          required:
                          - dockerfileConfigMap
                          type: object
                          properties:
                            dockerfileConfigMap:
                              description: A ConfigMap that has the Dockerfile under the key `dockerfile`.
                              required: *id001
                              type: object
                              properties:
                                name:
                                  description: The name of the object, which must be in the controller's namespace.
                                  maxLength: 253
                                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                  type: string
                            buildArgs:
                              description: The build arguments that are passed to the Dockerfile.
                              items:
                                required:
                                - name
                                - value
                                type: object
                                properties:
                                  name:
                                    description: The name of an `ARG` in the Dockerfile.
                                    maxLength: 253
                                    type: string
                                  value:
                                    description: The value of the build argument.
                                    maxLength: 4096
                                    type: string
                              maxItems: 64
                              type: array
                            secrets:
                              description: Secrets that are available during the build. They are not used to log
                                in to the registry.
                              items:
                                required: *id001
                                type: object
                                properties:
                                  name:
                                    description: The name of the object, which must be in the controller's namespace.
                                    maxLength: 253
                                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                                    type: string
                              maxItems: 16
                              type: array
                        inTreeModulesToRemove:
                          description: In-tree kernel modules that are unloaded before the module is loaded.
                          items:
                            maxLength: 253
                            type: string
                          maxItems: 32
                          type: array
                        registryTLS:
                          description: The TLS settings for the registry of this mapping's image.
                          type: object
                          properties:
                            insecure:
                              description: Connect to the registry over plain HTTP.
                              type: boolean
                            insecureSkipTLSVerify:
                              description: Do not verify the registry's certificate.
                              type: boolean
                    maxItems: 64
                    minItems: 1
                    type: array
                  modulesLoadingOrder:
                    description: The module in `moduleName`, followed by the modules that it depends on.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 32
                    type: array
                    x-kubernetes-list-type: set
                  firmwarePath:
                    description: The directory in the image that holds the module's firmware.
                    maxLength: 1024
                    type: string
                  registryTLS:
                    description: The TLS settings for the registries of all kernel mappings.
                    type: object
                    properties:
                      insecure:
                        description: Connect to the registry over plain HTTP.
                        type: boolean
                      insecureSkipTLSVerify:
                        description: Do not verify the registry's certificate.
                        type: boolean
                  version:
                    description: If this is set, a node changes its driver only once its label `gpuyard.dev/kernel-module-version`
                      has this value.
                    maxLength: 63
                    pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                    type: string
                  timeoutSeconds:
                    default: 1800
                    description: How long Kernel Module Management may take to unload a node's old driver, and to
                      build and load the new one. After that, the node's maintenance fails.
                    maximum: 2592000
                    minimum: 1
                    type: integer
          status:
            description: What the controller has done for this policy, and what needs attention.
            type: object
            properties:
              observedGeneration:
                default: 0
                description: The `metadata.generation` that this status describes.
                type: integer
              conditions:
                description: A list of meta/v1 Conditions. `Ready` says whether pods can get GPUs, and each other
                  condition reports on one feature.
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
                      description: The aspect of the resource that this condition reports on.
                      maxLength: 316
                      pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$
                      type: string
                    status:
                      description: 'Whether the condition holds: `True`, `False` or `Unknown`.'
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause of the status, as one CamelCase word that programs can rely on.
                      maxLength: 1024
                      pattern: ^([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)$
                      type: string
                    message:
                      description: The cause of the status, for a person to read.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` for which the condition was computed.
                      minimum: 0
                      type: integer
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      maxLength: 64
                      type: string
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              namespace:
                description: The namespace of the controller, from which `kubectl gpu` learns where to find it.
                maxLength: 253
                type: string
              image:
                description: The image that validation pods run.
                maxLength: 1024
                type: string
              agents:
                description: The pod counts of the agent's DaemonSet.
                required:
                - desired
                - ready
                - updated
                type: object
                properties:
                  desired:
                    description: The number of nodes that should run an agent.
                    type: integer
                  ready:
                    description: The number of nodes whose agent is ready.
                    type: integer
                  updated:
                    description: The number of nodes whose agent has the current settings.
                    type: integer
              draStatus:
                description: The number of ready agents and of all agents on nodes in `dra` mode, such as `3/4`.
                  It is `N/A` if that mode is not in use.
                maxLength: 253
                type: string
              devicePluginStatus:
                description: The number of ready agents and of all agents on nodes in `dp` mode, such as `3/4`.
                  It is `N/A` if that mode is not in use.
                maxLength: 253
                type: string
              kmmStatus:
                description: The number of nodes that have loaded `spec.kernelModule` and of those that should,
                  such as `3/4`. It can also be `N/A` or `Removing`.
                maxLength: 253
                type: string
              gpus:
                description: The number of GPUs that the nodes advertise, whether they are free or in use.
                type: integer
              ignoredFields:
                description: The fields of the spec that are set but have no effect.
                items:
                  required:
                  - field
                  - reason
                  type: object
                  properties:
                    field:
                      description: The path of the field, such as `spec.dp.plugin`.
                      maxLength: 1024
                      type: string
                    reason:
                      description: Why the field has no effect.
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

# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpudrivers.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPUDriver
    plural: gpudrivers
    singular: gpudriver
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Version
      type: string
      jsonPath: .spec.version
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Nodes
      type: integer
      jsonPath: .status.desired
    - name: Current
      type: integer
      jsonPath: .status.current
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: NVIDIA's driver for a pool of nodes.
        type: object
        required:
        - spec
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z0-9-]{1,32}$')
          message: the name may have 32 characters at most, and no dot
        properties:
          spec:
            required:
            - repository
            - version
            type: object
            properties:
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                  type: string
                description: Selects among the nodes that have an NVIDIA GPU. A node belongs to the oldest GPUDriver
                  that selects it.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: every key must be a valid label key
                  rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
              repository:
                description: The registry and path of the driver image, which is `<repository>/<image>:<version>-<OS>`.
                maxLength: 253
                pattern: ^[A-Za-z0-9][A-Za-z0-9._:/-]*$
                type: string
              image:
                default: driver
                description: The name of the image in that repository.
                maxLength: 128
                pattern: ^[a-z0-9][a-z0-9._/-]*$
                type: string
              version:
                description: The driver's version, or an image digest. A digest gets no suffix for the OS.
                maxLength: 71
                pattern: ^([A-Za-z0-9][A-Za-z0-9._-]{0,31}|sha256:[0-9a-f]{64})$
                type: string
              usePrecompiled:
                default: false
                description: Use an image that was built for the node's kernel. Its tag is `<version>-<kernel>-<OS>`.
                type: boolean
              kernelModuleType:
                default: auto
                description: Which kind of kernel module the image installs.
                enum:
                - auto
                - open
                - proprietary
                type: string
              kernelModuleConfig:
                description: A ConfigMap of module parameters, with keys such as `nvidia.conf`. Editing it upgrades
                  the nodes.
                required: &id001
                - name
                type: object
                properties:
                  name:
                    description: The name of the object, which must be in the controller's namespace.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
              repoConfig:
                description: A ConfigMap of repository files for the image's package manager. A precompiled image
                  ignores it.
                required: *id001
                type: object
                properties:
                  name:
                    description: The name of the object, which must be in the controller's namespace.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
              certConfig:
                description: A ConfigMap of CA certificates for those repositories. A precompiled image ignores
                  it.
                required: *id001
                type: object
                properties:
                  name:
                    description: The name of the object, which must be in the controller's namespace.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
              rdma:
                description: The settings for GPUDirect RDMA.
                type: object
                properties:
                  enabled:
                    default: false
                    description: Load `nvidia-peermem`, for GPUDirect RDMA. A node with a Mellanox device waits
                      for OFED first.
                    type: boolean
                  useHostMofed:
                    default: false
                    description: OFED is installed on the host. Otherwise NVIDIA's Network Operator must provide
                      it.
                    type: boolean
              env:
                description: Environment variables for the driver's container.
                items:
                  required:
                  - name
                  type: object
                  properties:
                    name:
                      description: The name of the environment variable.
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    value:
                      default: ''
                      description: The variable's value. Do not put a secret here.
                      maxLength: 4096
                      type: string
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              imagePullPolicy:
                default: IfNotPresent
                description: The pull policy of the driver image. Changing it restarts no driver.
                enum:
                - Always
                - IfNotPresent
                - Never
                type: string
              imagePullSecrets:
                description: The Secrets, in the controller's namespace, with which the image is pulled.
                items:
                  maxLength: 253
                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                  type: string
                maxItems: 16
                type: array
              upgradePolicy:
                description: How the nodes that run another driver are upgraded.
                type: object
                properties:
                  autoUpgrade:
                    default: false
                    description: Replace the driver on the nodes that run another one. If it is off, the other fields
                      here have no effect.
                    type: boolean
                  paused:
                    default: false
                    description: Start the upgrade on no further node. The nodes in progress go on.
                    type: boolean
                  canaries:
                    default: 1
                    description: How many nodes must pass validation before the others start.
                    maximum: 1000
                    minimum: 0
                    type: integer
                  maxParallelUpgrades:
                    default: 1
                    description: How many nodes are upgraded at a time. 0 is no limit. The ClusterPolicy's `disruption.maxUnavailable`
                      applies as well.
                    minimum: 0
                    type: integer
                  maxUnavailable:
                    default: 25%
                    description: How many of this pool's nodes may be cordoned or not ready, for any reason, before
                      no further upgrade starts.
                    maxLength: 4
                    minimum: 0
                    pattern: ^(100|[1-9]?[0-9])%$
                    x-kubernetes-int-or-string: true
                  timeoutSeconds:
                    default: 1200
                    description: How long a node's new driver pod has to become ready.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                  waitForCompletion:
                    description: The pods that may finish before a node's GPUs are drained.
                    type: object
                    properties:
                      podSelector:
                        default: ''
                        description: The pods that match this label selector may finish before anything is evicted.
                          If it is empty, no pod is waited for.
                        maxLength: 1024
                        type: string
                      timeoutSeconds:
                        default: 0
                        description: How long to wait for those pods. The upgrade then goes on. 0 waits for ever.
                        maximum: 2592000
                        minimum: 0
                        type: integer
                  podDeletion:
                    description: How the pods that use a node's GPUs are evicted.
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
                      timeoutSeconds:
                        default: 300
                        description: How long the evicted pods have to end. 0 waits for ever.
                        maximum: 2592000
                        minimum: 0
                        type: integer
                  drain:
                    description: Whether and how the node's other pods are evicted too.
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
                      timeoutSeconds:
                        default: 300
                        description: How long the evicted pods have to end. 0 waits for ever.
                        maximum: 2592000
                        minimum: 0
                        type: integer
                      enable:
                        default: false
                        description: If `podDeletion` times out, evict the node's other pods too, under these settings.
                          Otherwise the node's upgrade fails then.
                        type: boolean
                      podSelector:
                        default: ''
                        description: Of the node's other pods, evict only those that match this label selector.
                        maxLength: 1024
                        type: string
          status:
            type: object
            properties:
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                type: integer
              conditions:
                description: The condition `Ready`, which is true once every node runs this driver.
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
              desired:
                description: How many nodes get their driver from this GPUDriver.
                type: integer
              current:
                description: How many of those nodes run the driver that the spec describes.
                type: integer
              nodes:
                description: The step of each node. The nodes that are not done come first.
                items:
                  required:
                  - node
                  - step
                  type: object
                  properties:
                    node:
                      description: The node's name.
                      maxLength: 253
                      type: string
                    step:
                      description: The step of the node's maintenance, or `Failed`, `Waiting`, `Installing`, `LeftAlone`
                        or `Done`.
                      maxLength: 253
                      type: string
                    since:
                      description: When the step began.
                      maxLength: 253
                      type: string
                    blocker:
                      description: What the node waits for, or why it failed.
                      maxLength: 1024
                      type: string
                maxItems: 256
                type: array

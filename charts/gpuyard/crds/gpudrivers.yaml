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
                description: Of the nodes that have an NVIDIA GPU. The oldest pool that selects a node has it.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: every key must be a valid label key
                  rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
              repository:
                description: The image is `<repository>/<image>:<version>-<OS>`.
                maxLength: 253
                pattern: ^[A-Za-z0-9][A-Za-z0-9._:/-]*$
                type: string
              image:
                default: driver
                description: Its name there.
                maxLength: 128
                pattern: ^[a-z0-9][a-z0-9._/-]*$
                type: string
              version:
                description: A digest gets no suffix.
                maxLength: 71
                pattern: ^([A-Za-z0-9][A-Za-z0-9._-]{0,31}|sha256:[0-9a-f]{64})$
                type: string
              usePrecompiled:
                default: false
                description: Put the kernel's version before the OS.
                type: boolean
              kernelModuleType:
                default: auto
                description: For the image.
                enum:
                - auto
                - open
                - proprietary
                type: string
              kernelModuleConfig:
                description: A ConfigMap of module parameters, with keys such as `nvidia.conf`. An edit of it is
                  an upgrade.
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
                description: For the driver's container.
                items:
                  required:
                  - name
                  type: object
                  properties:
                    name:
                      description: Its name.
                      maxLength: 253
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                      type: string
                    value:
                      default: ''
                      description: Not for secrets.
                      maxLength: 4096
                      type: string
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              imagePullPolicy:
                default: IfNotPresent
                description: Changing it restarts nothing.
                enum:
                - Always
                - IfNotPresent
                - Never
                type: string
              imagePullSecrets:
                description: In the controller's namespace.
                items:
                  maxLength: 253
                  pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                  type: string
                maxItems: 16
                type: array
              upgradePolicy:
                type: object
                properties:
                  autoUpgrade:
                    default: false
                    description: Replace the driver on nodes that have another. Off ignores the rest.
                    type: boolean
                  paused:
                    default: false
                    description: Start on no further node.
                    type: boolean
                  canaries:
                    default: 1
                    description: How many nodes must pass validation before the others start.
                    maximum: 1000
                    minimum: 0
                    type: integer
                  maxParallelUpgrades:
                    default: 1
                    description: 0 is no limit. The policy's `disruption.maxUnavailable` holds as well.
                    minimum: 0
                    type: integer
                  maxUnavailable:
                    default: 25%
                    description: Of this pool's nodes, counting those that are cordoned or not ready for any reason.
                    maxLength: 4
                    minimum: 0
                    pattern: ^(100|[1-9]?[0-9])%$
                    x-kubernetes-int-or-string: true
                  timeoutSeconds:
                    default: 1200
                    description: For the new driver to come up.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                  waitForCompletion:
                    type: object
                    properties:
                      podSelector:
                        default: ''
                        description: Pods that match this label selector may finish first. Empty waits for none.
                        maxLength: 1024
                        type: string
                      timeoutSeconds:
                        default: 0
                        description: Then it goes on. 0 waits for ever.
                        maximum: 2592000
                        minimum: 0
                        type: integer
                  podDeletion:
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
                        description: Then the node fails. 0 waits for ever.
                        maximum: 2592000
                        minimum: 0
                        type: integer
                  drain:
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
                        description: Then the node fails. 0 waits for ever.
                        maximum: 2592000
                        minimum: 0
                        type: integer
                      enable:
                        default: false
                        description: If `podDeletion` runs out of time, evict the node's other pods too, by these
                          rules.
                        type: boolean
                      podSelector:
                        default: ''
                        description: Only those of the others that match.
                        maxLength: 1024
                        type: string
          status:
            type: object
            properties:
              observedGeneration:
                default: 0
                description: The generation of the spec that the rest describes.
                type: integer
              conditions:
                description: '`Ready`.'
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
                description: How many nodes get their driver from it.
                type: integer
              current:
                description: How many of those run this one.
                type: integer
              nodes:
                description: Those that are not done come first.
                items:
                  required:
                  - node
                  - step
                  type: object
                  properties:
                    node:
                      description: Its name.
                      maxLength: 253
                      type: string
                    step:
                      description: One of maintenance's, or `Failed`, `Waiting`, `Installing`, `LeftAlone` or `Done`.
                      maxLength: 253
                      type: string
                    since:
                      description: When that began.
                      maxLength: 253
                      type: string
                    blocker:
                      description: What it waits for, or why it failed.
                      maxLength: 1024
                      type: string
                maxItems: 256
                type: array

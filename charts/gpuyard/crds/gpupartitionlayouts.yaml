# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupartitionlayouts.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPUPartitionLayout
    plural: gpupartitionlayouts
    shortNames:
    - gpulayout
    singular: gpupartitionlayout
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: GPUs
      type: integer
      jsonPath: .status.selected
    - name: Settled
      type: integer
      jsonPath: .status.settled
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Says how the GPUs of some nodes are partitioned and shared. Deleting it keeps the partitions.
        type: object
        required:
        - spec
        properties:
          spec:
            description: Which GPUs the layout applies to, and how they are to be partitioned and shared.
            required:
            - nodeSelector
            - gpus
            type: object
            properties:
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                  type: string
                description: The labels that a node must have for this layout to apply. An empty map selects every
                  node.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: every key must be a valid label key
                  rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
              gpus:
                description: Groups of GPUs, each with the partitions that its GPUs should have. A GPU follows the
                  first group that selects it, and a GPU that no group selects is left alone.
                items:
                  type: object
                  x-kubernetes-validations:
                  - message: set only one of migProfiles, virtualFunctions and whole
                    rule: size([has(self.migProfiles), has(self.virtualFunctions), self.?whole.orValue(false)].filter(given,
                      given)) < 2
                  - message: set migProfiles, virtualFunctions, whole, sharing or passthrough
                    rule: true in [has(self.migProfiles), has(self.virtualFunctions), self.?whole.orValue(false)]
                      || has(self.sharing) || self.?passthrough.orValue(false)
                  - fieldPath: .passthrough
                    message: cannot be combined with migProfiles or sharing
                    rule: '!self.?passthrough.orValue(false) || !has(self.migProfiles) && !has(self.sharing)'
                  properties:
                    vendor:
                      description: Select only this vendor's GPUs.
                      enum:
                      - nvidia
                      - intel
                      type: string
                    indexes:
                      description: Select only the GPUs with these indexes. Each vendor's GPUs on a node are numbered
                        from 0, in PCI order.
                      items:
                        maximum: 127
                        minimum: 0
                        type: integer
                      maxItems: 128
                      type: array
                    slots:
                      description: Select only the GPUs at these PCI addresses.
                      items:
                        maxLength: 16
                        pattern: ^(([0-9a-fA-F]{1,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}[.][0-7])$
                        type: string
                      maxItems: 128
                      type: array
                    deviceIDs:
                      description: Select only the GPUs with these PCI device IDs, such as `0x2330`.
                      items:
                        maxLength: 16
                        pattern: ^(0x[0-9a-f]{4})$
                        type: string
                      maxItems: 128
                      type: array
                    migProfiles:
                      additionalProperties:
                        maximum: 64
                        minimum: 0
                        type: integer
                      description: The number of MIG instances of each profile to create on each selected NVIDIA
                        GPU. An empty map turns MIG on and creates no instance.
                      maxProperties: 16
                      type: object
                      x-kubernetes-validations:
                      - message: every key must be a profile such as 1g.10gb
                        rule: self.all(name, name.matches('^[0-9]{1,2}g[.][0-9]{1,4}gb([+-][a-z.]{1,8})?$'))
                    virtualFunctions:
                      description: The number of SR-IOV virtual functions to create on each selected Intel GPU.
                      maximum: 255
                      minimum: 1
                      type: integer
                    whole:
                      description: Keep each selected GPU unpartitioned, with MIG off and no virtual functions.
                      type: boolean
                    sharing:
                      description: Let several claims use each selected GPU, or each of its partitions. A group
                        that sets only `sharing` leaves the existing partitions as they are.
                      type: object
                      x-kubernetes-validations:
                      - message: set shares or memoryMiB
                        rule: has(self.shares) != has(self.memoryMiB)
                      properties:
                        shares:
                          description: 'Share by count: the number of claims that can use each device at the same
                            time.'
                          maximum: 64
                          minimum: 2
                          type: integer
                        memoryMiB:
                          description: 'Share by memory: the MiB that a claim gets if it requests no amount. Where
                            a shared device is advertised as replicas, each replica always gets this amount.'
                          maximum: 16777216
                          minimum: 1
                          type: integer
                    passthrough:
                      description: Advertise each selected GPU, or its virtual functions, only for passthrough with
                        VFIO. This needs `dra.manageBinding` in the ClusterPolicy.
                      type: boolean
                maxItems: 16
                minItems: 1
                type: array
          status:
            description: How far the selected GPUs are in following the layout.
            type: object
            properties:
              observedGeneration:
                default: 0
                description: The `metadata.generation` that this status describes.
                type: integer
              conditions:
                description: The condition `Ready` is true once every selected GPU is partitioned as the layout
                  asks.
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
              selected:
                description: The number of GPUs that this layout applies to.
                type: integer
              settled:
                description: The number of selected GPUs that are partitioned as the layout asks.
                type: integer
              gpus:
                description: The progress of each selected GPU, for 256 GPUs at most. GPUs that are not settled
                  come first.
                items:
                  required:
                  - node
                  - slot
                  - step
                  type: object
                  properties:
                    node:
                      description: The name of the GPU's node.
                      maxLength: 253
                      type: string
                    slot:
                      description: The GPU's PCI address.
                      maxLength: 253
                      type: string
                    step:
                      description: 'How far the GPU is in following the layout: `Settled`, `Partitioning`, `Resetting`,
                        `Blocked`, `ModeChangePending`, `Impossible`, `Failing` or `Waiting`.'
                      maxLength: 253
                      type: string
                    message:
                      description: What keeps the GPU from following the layout.
                      maxLength: 1024
                      type: string
                maxItems: 256
                type: array

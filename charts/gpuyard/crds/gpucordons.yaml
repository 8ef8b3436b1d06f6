# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpucordons.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPUCordon
    plural: gpucordons
    singular: gpucordon
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .status.gpus[0].node
    - name: Slot
      type: string
      jsonPath: .status.gpus[0].slot
    - name: Cordoned
      type: string
      jsonPath: .status.conditions[?(@.type=="Cordoned")].status
    - name: Drained
      type: string
      jsonPath: .status.conditions[?(@.type=="Drained")].status
    - name: Reason
      type: string
      jsonPath: .spec.reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Serial
      type: string
      jsonPath: .status.gpus[0].serial
      priority: 1
    - name: UUID
      type: string
      jsonPath: .status.gpus[0].uuid
      priority: 1
    schema:
      openAPIV3Schema:
        description: Takes GPUs out of service for as long as it exists.
        type: object
        required:
        - spec
        properties:
          spec:
            required:
            - reason
            type: object
            x-kubernetes-validations:
            - message: set exactly one of serial, uuid and node
              rule: '[has(self.serial), has(self.uuid), has(self.node)].exists_one(given, given)'
            - message: node and slot go together
              rule: has(self.node) == has(self.slot)
            properties:
              force:
                default: false
                description: Also evict pods that no controller would replace.
                type: boolean
              deleteEmptyDir:
                default: false
                description: Also evict pods that would lose an emptyDir on disk.
                type: boolean
              serial:
                description: Cordon every GPU of the board that has this serial, on whichever node it is.
                maxLength: 128
                pattern: ^\S(.*\S)?$
                type: string
              uuid:
                description: Cordon the GPU that has this UUID, on whichever node it is.
                maxLength: 128
                pattern: ^\S(.*\S)?$
                type: string
              node:
                description: Together with `slot`, cordon whichever GPU is in that PCI slot of this node.
                maxLength: 253
                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                type: string
              slot:
                description: The PCI address of the slot on `node`, such as `0000:3b:00.0`.
                maxLength: 16
                pattern: ^(([0-9a-fA-F]{1,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}[.][0-7])$
                type: string
              reason:
                description: Why the GPUs are out of service, such as a ticket's number.
                maxLength: 256
                minLength: 1
                type: string
              drain:
                default: false
                description: Also evict the pods that use these GPUs.
                type: boolean
          status:
            type: object
            properties:
              observedGeneration:
                default: 0
                description: The generation of the spec that this status describes.
                type: integer
              conditions:
                description: The condition `Cordoned`, and also `Drained` if `drain` is set.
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
              gpus:
                description: The GPUs that the cordon covers now.
                items:
                  required:
                  - node
                  - slot
                  type: object
                  properties:
                    node:
                      description: The node that the GPU is in.
                      maxLength: 253
                      type: string
                    slot:
                      description: The GPU's PCI address.
                      maxLength: 253
                      type: string
                    serial:
                      description: The serial of the GPU's board.
                      maxLength: 253
                      type: string
                    uuid:
                      description: The UUID that the driver gives the GPU.
                      maxLength: 253
                      type: string
                maxItems: 16
                type: array
              pods:
                description: The pods that the drain still waits for.
                items:
                  required:
                  - name
                  - state
                  type: object
                  properties:
                    name:
                      description: The pod, as `namespace/name`.
                      maxLength: 317
                      type: string
                    state:
                      description: '`ending` if the pod is terminating, and otherwise why it could not be evicted.'
                      maxLength: 1024
                      type: string
                    needs:
                      description: The fields of the spec that would allow the pod's eviction.
                      items:
                        maxLength: 253
                        type: string
                      maxItems: 8
                      type: array
                maxItems: 64
                type: array

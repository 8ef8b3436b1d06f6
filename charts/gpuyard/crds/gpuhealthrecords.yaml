# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuhealthrecords.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPUHealthRecord
    plural: gpuhealthrecords
    shortNames:
    - ghr
    singular: gpuhealthrecord
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {}
    additionalPrinterColumns:
    - name: Serial
      type: string
      jsonPath: .status.card.serial
    - name: Node
      type: string
      jsonPath: .status.location.node
    - name: Slot
      type: string
      jsonPath: .status.location.slot
    - name: Fault
      type: string
      jsonPath: .status.faults[0].kind
    - name: Verdict
      type: string
      jsonPath: .status.verdict.kind
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Model
      type: string
      jsonPath: .status.card.model
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.verdict.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: The faults of one card, wherever it has been. It names no pod or namespace.
        type: object
        properties:
          spec:
            description: A GPUHealthRecord has no settings, so this is empty.
            type: object
          status:
            description: What is remembered of the card. The controller writes all of it.
            required:
            - card
            - location
            type: object
            properties:
              card:
                description: The card's identity.
                type: object
                properties:
                  uuid:
                    description: The UUID that the driver gives the GPU.
                    maxLength: 253
                    type: string
                  serial:
                    description: The serial of the board. A card with no UUID and no serial of its own is known
                      only by its slot.
                    maxLength: 253
                    type: string
                  vendor:
                    description: The card's vendor, such as `nvidia` or `intel`.
                    maxLength: 253
                    type: string
                  model:
                    description: The card's product name.
                    maxLength: 253
                    type: string
              location:
                description: Where the card is, or was last seen.
                required:
                - node
                - slot
                - since
                type: object
                properties:
                  node:
                    description: The node in which the card was last seen.
                    maxLength: 253
                    type: string
                  slot:
                    description: The card's PCI address in that node.
                    maxLength: 253
                    type: string
                  since:
                    description: When the record first had the card in this slot.
                    format: date-time
                    maxLength: 64
                    type: string
                  replaced:
                    default: false
                    description: Whether another card has been seen in the slot since.
                    type: boolean
              faults:
                description: The card's own faults that have not ended. Those of its slot or its node are not recorded.
                items:
                  required:
                  - id
                  - kind
                  - message
                  - action
                  - since
                  - node
                  - slot
                  - incident
                  type: object
                  properties:
                    id:
                      description: The ID of the fault. To clear the fault, put this ID in the annotation `gpuyard.dev/clear-faults`.
                      maxLength: 253
                      type: string
                    kind:
                      description: The kind of fault, such as `Xid` or `Lost`.
                      maxLength: 253
                      type: string
                    xid:
                      description: The number of the NVIDIA Xid error, if the fault's kind is `Xid`.
                      type: integer
                    message:
                      description: A description of the fault, for a person to read.
                      maxLength: 1024
                      type: string
                    evidence:
                      default: ''
                      description: The kernel's line or the readings that show the fault.
                      maxLength: 512
                      type: string
                    action:
                      description: The action that was advised where the fault began.
                      maxLength: 253
                      type: string
                    since:
                      description: When the fault began.
                      format: date-time
                      maxLength: 64
                      type: string
                    node:
                      description: The node in which the fault began.
                      maxLength: 253
                      type: string
                    slot:
                      description: The PCI address at which the fault began.
                      maxLength: 253
                      type: string
                    incident:
                      description: The ID of the incident that the fault is a part of.
                      maxLength: 253
                      type: string
                    moved:
                      default: false
                      description: Whether the card has left that slot since. Only a validation or a person then
                        ends the fault.
                      type: boolean
                    follows:
                      default: true
                      description: Whether the fault keeps the card out of service in any other slot.
                      type: boolean
                maxItems: 32
                type: array
              incidents:
                description: The card's latest incidents, oldest first. An incident is one burst of faults.
                items:
                  required:
                  - id
                  - errors
                  - start
                  - node
                  - slot
                  type: object
                  properties:
                    id:
                      description: The ID of the incident's first fault.
                      maxLength: 253
                      type: string
                    errors:
                      description: The incident's errors in their order, such as `Xid 79` and `Lost`.
                      items:
                        maxLength: 253
                        type: string
                      maxItems: 8
                      minItems: 1
                      type: array
                    start:
                      description: When the first fault began.
                      format: date-time
                      maxLength: 64
                      type: string
                    end:
                      description: When the last fault ended. It is absent while a fault is open.
                      format: date-time
                      maxLength: 64
                      type: string
                    node:
                      description: The node that the card was in.
                      maxLength: 253
                      type: string
                    slot:
                      description: The card's PCI address in that node.
                      maxLength: 253
                      type: string
                    nodeGPUs:
                      default: 1
                      description: The number of GPUs that the node had.
                      type: integer
                    workloads:
                      description: The workloads that had the card when the incident began. It is absent until the
                        history has told.
                      items:
                        required:
                        - digest
                        type: object
                        properties:
                          digest:
                            description: A digest of the workload's namespace, kind and name. `kubectl gpu suspects`
                              shows the name.
                            maxLength: 253
                            type: string
                          gpus:
                            default: 1
                            description: The number of GPUs that the workload had in the whole cluster at the time.
                            type: integer
                      maxItems: 8
                      type: array
                    blame:
                      default: Card
                      description: 'What the incident is held against: the `Card`, a `Workload` or the `Node`.'
                      enum:
                      - Card
                      - Workload
                      - Node
                      type: string
                    blamedWorkload:
                      description: The digest of the workload that is blamed.
                      maxLength: 253
                      type: string
                    cleared:
                      default: false
                      description: Whether a person has cleared a verdict since, so that the incident no longer
                        counts.
                      type: boolean
                maxItems: 32
                type: array
              verdict:
                description: This is set while the card is out of service as a repeat offender.
                required:
                - id
                - kind
                - message
                - since
                type: object
                properties:
                  id:
                    description: To clear the verdict, put this ID in the annotation `gpuyard.dev/clear-faults`.
                    maxLength: 253
                    type: string
                  kind:
                    description: The kind of the fault that the card shows for the verdict, which is `RepeatOffender`.
                    maxLength: 253
                    type: string
                  message:
                    description: The reason for the verdict, for a person to read.
                    maxLength: 1024
                    type: string
                  since:
                    description: When the verdict was reached.
                    format: date-time
                    maxLength: 64
                    type: string
              clearedFaults:
                description: The IDs of the latest faults that a person or a validation ended, which an agent may
                  still report.
                items:
                  maxLength: 253
                  type: string
                maxItems: 32
                type: array

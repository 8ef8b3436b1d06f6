# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuremediations.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPURemediation
    plural: gpuremediations
    singular: gpuremediation
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .status.gpu.node
    - name: Slot
      type: string
      jsonPath: .status.gpu.slot
    - name: State
      type: string
      jsonPath: .status.state
    - name: Step
      type: string
      jsonPath: .status.step
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Age
      type: date
      jsonPath: .status.startedAt
    - name: Serial
      type: string
      jsonPath: .status.gpu.serial
      priority: 1
    - name: UUID
      type: string
      jsonPath: .status.gpu.uuid
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Tracks the repair of one faulty GPU. The controller creates and deletes it.
        type: object
        required:
        - spec
        properties:
          spec:
            required:
            - gpu
            type: object
            properties:
              gpu:
                description: The GPU, where its first fault was seen. It is followed by its UUID, or else by its
                  serial.
                required:
                - node
                - slot
                type: object
                properties:
                  node:
                    description: The node that the GPU is in.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
                  slot:
                    description: The GPU's PCI address.
                    maxLength: 16
                    pattern: ^(([0-9a-fA-F]{1,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}[.][0-7])$
                    type: string
                  uuid:
                    description: The UUID that the driver gives the GPU.
                    maxLength: 253
                    type: string
                  serial:
                    description: The serial of the GPU's board, unless only the slot tells the board's GPUs apart.
                    maxLength: 253
                    type: string
              approved:
                description: Allows the one step whose `status.stepId` this is.
                maxLength: 253
                type: string
              release:
                description: Any new value ends the remediation. It lifts the GPU's hold and its mark, and clears
                  no fault.
                maxLength: 253
                type: string
          status:
            type: object
            properties:
              state:
                default: Waiting
                description: How the remediation stands.
                enum:
                - Waiting
                - WaitingForApproval
                - InProgress
                - NeedsAttention
                - MarkedForReplacement
                - Repaired
                - Released
                type: string
              reason:
                description: The cause of the state, as one CamelCase word that programs can rely on.
                maxLength: 253
                type: string
              message:
                description: The cause of the state, for a person to read.
                maxLength: 1024
                type: string
              gpu:
                description: The GPU, where it was last seen.
                required: &id002
                - node
                - slot
                type: object
                properties:
                  node:
                    description: The node that the GPU is in.
                    maxLength: 253
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                    type: string
                  slot:
                    description: The GPU's PCI address.
                    maxLength: 16
                    pattern: ^(([0-9a-fA-F]{1,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}[.][0-7])$
                    type: string
                  uuid:
                    description: The UUID that the driver gives the GPU.
                    maxLength: 253
                    type: string
                  serial:
                    description: The serial of the GPU's board, unless only the slot tells the board's GPUs apart.
                    maxLength: 253
                    type: string
              step:
                description: The step that runs, or that comes next.
                enum: &id001
                - Validate
                - Drain
                - Reset
                - Reboot
                - Replace
                type: string
              stepId:
                description: The value of `spec.approved` that allows this step, once.
                maxLength: 253
                type: string
              held:
                default: false
                description: Whether a GPUCordon keeps the GPU out of service until it has passed validation.
                type: boolean
              faults:
                description: The faults that the GPU has had since `startedAt`.
                items:
                  required:
                  - id
                  - kind
                  - action
                  - message
                  - since
                  type: object
                  properties:
                    id:
                      description: The fault's ID in the PhysicalGPU.
                      maxLength: 253
                      type: string
                    kind:
                      description: The kind of fault.
                      maxLength: 253
                      type: string
                    xid:
                      description: The number of the Xid error.
                      type: integer
                    action:
                      description: What the fault calls for.
                      maxLength: 253
                      type: string
                    message:
                      description: What is wrong.
                      maxLength: 1024
                      type: string
                    evidence:
                      description: The kernel's line, or the readings, that showed the fault.
                      maxLength: 512
                      type: string
                    since:
                      description: When the fault began.
                      format: date-time
                      maxLength: 64
                      type: string
                maxItems: 33
                type: array
              attempts:
                description: The latest attempts, oldest first. One without an outcome has not ended.
                items:
                  required:
                  - id
                  - step
                  - startedAt
                  type: object
                  properties:
                    id:
                      description: The attempt's `stepId`, or `outside` for a reboot that was not made for this
                        GPU.
                      maxLength: 253
                      type: string
                    step:
                      description: What was tried.
                      enum: *id001
                      type: string
                    startedAt:
                      description: When the attempt was asked for.
                      format: date-time
                      maxLength: 64
                      type: string
                    endedAt:
                      description: When it got its outcome.
                      format: date-time
                      maxLength: 64
                      type: string
                    outcome:
                      description: How it ended. `NotRun` and `NotValidated` are not held against the GPU.
                      enum:
                      - Passed
                      - Drained
                      - FaultRemained
                      - ValidationFailed
                      - NotValidated
                      - NotRun
                      type: string
                    message:
                      description: The details of the outcome.
                      maxLength: 1024
                      type: string
                maxItems: 16
                type: array
              startedAt:
                description: When the controller noticed the present trouble.
                format: date-time
                maxLength: 64
                type: string
              endedAt:
                description: When the GPU was repaired or released.
                format: date-time
                maxLength: 64
                type: string
              lastRepair:
                description: The last reset or reboot since `startedAt`. A fault that is still there gets the step
                  after it.
                enum: *id001
                type: string
              previousRepair:
                description: The repair that last returned the GPU to service. A fault that is back soon gets the
                  step after it.
                required:
                - step
                - endedAt
                - faults
                type: object
                properties:
                  step:
                    description: The step that ended the faults.
                    enum: *id001
                    type: string
                  endedAt:
                    description: When the GPU returned to service.
                    format: date-time
                    maxLength: 64
                    type: string
                  faults:
                    description: The kinds of those faults, each with its Xid if it had one.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 33
                    type: array
              failedValidation:
                default: false
                description: Whether the GPU has failed a validation since `lastRepair`.
                type: boolean
              bootId:
                description: The boot of the node in which the GPU was last seen.
                maxLength: 253
                type: string
              sequence:
                default: 0
                description: A counter that makes each `stepId` new.
                type: integer
              observedRelease:
                description: The value of `spec.release` that has been acted on.
                maxLength: 253
                type: string
              report:
                description: The facts for a warranty return (RMA). `kubectl gpu remediation report` adds the GPU's
                  history.
                required:
                - markedAt
                - cause
                - gpu
                type: object
                properties:
                  markedAt:
                    description: When the GPU was marked for replacement.
                    format: date-time
                    maxLength: 64
                    type: string
                  cause:
                    description: Why it was marked.
                    maxLength: 1024
                    type: string
                  gpu:
                    description: The GPU, and where it was then.
                    required: *id002
                    type: object
                    properties:
                      node:
                        description: The node that the GPU is in.
                        maxLength: 253
                        pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*)$
                        type: string
                      slot:
                        description: The GPU's PCI address.
                        maxLength: 16
                        pattern: ^(([0-9a-fA-F]{1,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}[.][0-7])$
                        type: string
                      uuid:
                        description: The UUID that the driver gives the GPU.
                        maxLength: 253
                        type: string
                      serial:
                        description: The serial of the GPU's board, unless only the slot tells the board's GPUs
                          apart.
                        maxLength: 253
                        type: string
                  productName:
                    description: The GPU's model.
                    maxLength: 253
                    type: string
                  driverVersion:
                    description: The version of its driver.
                    maxLength: 253
                    type: string
                  firmware:
                    additionalProperties:
                      maxLength: 253
                      type: string
                    description: Its firmware versions, by component.
                    maxProperties: 32
                    type: object

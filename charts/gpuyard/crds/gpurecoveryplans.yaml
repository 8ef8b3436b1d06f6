# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpurecoveryplans.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPURecoveryPlan
    plural: gpurecoveryplans
    singular: gpurecoveryplan
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Device
      type: string
      jsonPath: .spec.deviceId
    - name: Reset
      type: string
      jsonPath: .spec.defaultResetType
    - name: State
      type: string
      jsonPath: .status.state
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: How GPUs of one model are reset, once that is approved.
        type: object
        required:
        - spec
        x-kubernetes-validations:
        - rule: '(has(self.spec.firmware) ? has(oldSelf.spec.firmware) && self.spec.firmware == oldSelf.spec.firmware
            : !has(oldSelf.spec.firmware)) || !(has(oldSelf.status) && has(oldSelf.status.events) && oldSelf.status.events.exists(e,
            e.recoveryType.type == ''reflash'' && e.state in [''in-progress'', ''blocked'']))'
          message: firmware cannot change during a reflash
        properties:
          spec:
            required:
            - deviceId
            - defaultResetType
            type: object
            x-kubernetes-validations:
            - fieldPath: .xpuSmi
              message: is needed for Intel GPUs
              rule: self.defaultResetType == 'nvidia' || has(self.xpuSmi)
            properties:
              deviceId:
                description: The PCI device ID of the plan's GPUs. If two plans match a GPU, the older one has it.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              subDeviceId:
                description: Match only the GPUs with this PCI subsystem device ID.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              subVendorId:
                description: Match only the GPUs with this PCI subsystem vendor ID.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              defaultResetType:
                description: How a GPU is reset. `nvidia` makes this a plan for NVIDIA GPUs, which `nvidia-smi --gpu-reset`
                  resets. The other types are for Intel GPUs.
                enum:
                - slot
                - amc
                - sbr
                - nvidia
                type: string
              maxRetries:
                default: 3
                description: How often a failed recovery is retried. After that, only an approval by the event's
                  ID starts another attempt.
                maximum: 100
                minimum: 0
                type: integer
              xpuSmi:
                description: The image that resets Intel GPUs.
                required:
                - image
                type: object
                properties:
                  image:
                    description: An image that has `xpu-smi` and a shell.
                    maxLength: 512
                    minLength: 1
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  pullPolicy:
                    default: IfNotPresent
                    description: The pull policy of that image.
                    enum:
                    - Always
                    - IfNotPresent
                    - Never
                    type: string
                  insecureSkipTLSVerify:
                    description: This field is accepted and has no effect, because the nodes pull the images under
                      their own settings.
                    type: boolean
              firmware:
                description: The firmware for a reflash.
                required:
                - source
                - file
                type: object
                properties:
                  source:
                    description: Where the firmware comes from.
                    type: object
                    properties:
                      containerSource:
                        description: An image that has the firmware.
                        required:
                        - name
                        type: object
                        properties:
                          name:
                            description: An image that has a shell, and the firmware file under `/fwupdate`.
                            maxLength: 512
                            minLength: 1
                            pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                            type: string
                          insecureSkipTLSVerify:
                            description: This field is accepted and has no effect, because the nodes pull the images
                              under their own settings.
                            type: boolean
                      volumeSource:
                        description: This field is accepted and has no effect. A reflash needs `containerSource`.
                        required:
                        - name
                        type: object
                        properties:
                          name:
                            description: This field is accepted and has no effect. A reflash needs `containerSource`.
                            maxLength: 253
                            type: string
                  file:
                    description: The name of the file that a reflash writes.
                    maxLength: 253
                    pattern: ^[a-zA-Z0-9_][a-zA-Z0-9._-]*$
                    type: string
              drain:
                description: How the pods that use the node's GPUs are removed before a recovery.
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
                  enable:
                    default: true
                    description: Evict the pods that use the vendor's GPUs on the node. If it is off, the recovery
                      waits for them to end.
                    type: boolean
                  timeoutSeconds:
                    default: 300
                    description: How long those pods have to end. The attempt then fails. 0 waits for ever.
                    maximum: 2592000
                    minimum: 0
                    type: integer
                  namespacesToSkip:
                    description: The pods in these namespaces are waited for, and never evicted.
                    items:
                      maxLength: 63
                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?)$
                      type: string
                    maxItems: 64
                    type: array
                    x-kubernetes-list-type: set
              timeouts:
                description: How long the Jobs may run.
                type: object
                properties:
                  resetSeconds:
                    default: 300
                    description: How long the Job of a reset may run. The GPU then has 60 seconds to become healthy.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                  reflashSeconds:
                    default: 600
                    description: How long the Job of a reflash may run. The GPU then has 60 seconds to become healthy.
                    maximum: 2592000
                    minimum: 1
                    type: integer
              skipImageVerification:
                default: false
                description: Do not try the images on the node before it is cordoned.
                type: boolean
              tolerations:
                description: This field is accepted and has no effect, because the Jobs tolerate every taint.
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
              approvals:
                description: The recoveries that are allowed. No GPU is reset without an approval.
                items:
                  type: object
                  x-kubernetes-validations:
                  - message: set eventId or selector
                    rule: has(self.eventId) != has(self.selector)
                  - fieldPath: .persistent
                    message: needs a selector
                    rule: '!self.?persistent.orValue(false) || has(self.selector)'
                  properties:
                    id:
                      description: Identifies the approval. The controller fills it in if it is unset.
                      maxLength: 63
                      minLength: 1
                      type: string
                    eventId:
                      description: Approve the event with this ID, even if its retries are spent.
                      maxLength: 253
                      type: string
                    selector:
                      description: Approve the events that match.
                      type: object
                      properties:
                        recoveryType:
                          description: Approve only the events for which this type is suggested.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                        nodeName:
                          description: Approve only the events on this node.
                          maxLength: 253
                          type: string
                        nodeSelector:
                          additionalProperties:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                            type: string
                          description: Approve only the events on nodes with these labels.
                          maxProperties: 32
                          type: object
                          x-kubernetes-validations:
                          - message: every key must be a valid label key
                            rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                    override:
                      description: Carry out another type of recovery than the suggested one.
                      required:
                      - recoveryType
                      type: object
                      properties:
                        recoveryType:
                          description: The type of recovery to use in place of the suggested one.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                    persistent:
                      default: false
                      description: Keep the approval for later events and for retries.
                      type: boolean
                    consumed:
                      default: false
                      description: The controller sets this once an approval that is not persistent has been used.
                      type: boolean
                    comment:
                      description: A note for other people, such as a ticket's number.
                      maxLength: 1024
                      type: string
                maxItems: 256
                type: array
                x-kubernetes-validations:
                - message: each id must be unique
                  rule: self.all(a, !has(a.id) || self.exists_one(b, has(b.id) && b.id == a.id))
          status:
            type: object
            properties:
              state:
                description: '`active` while any GPU needs recovery, and `error` if an event''s retries are spent
                  or its firmware is missing.'
                enum:
                - idle
                - active
                - error
                type: string
              messages:
                description: The latest changes of the events, oldest first.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 50
                type: array
              events:
                description: One event for each GPU that needs recovery.
                items:
                  required:
                  - id
                  - nodeName
                  - gpuBDF
                  - reason
                  - recoveryType
                  - state
                  type: object
                  properties:
                    id:
                      description: The event's ID, as `evt-<node>-<type>-<PCI address>`.
                      maxLength: 253
                      type: string
                    nodeName:
                      description: The node that the GPU is in.
                      maxLength: 253
                      type: string
                    gpuBDF:
                      description: The GPU's PCI address.
                      maxLength: 253
                      type: string
                    reason:
                      description: 'Why the GPU needs recovery: `gpu-wedged`, `survivability-mode` or `gpu-reset-required`.'
                      maxLength: 253
                      type: string
                    recoveryType:
                      description: The suggested and the chosen type of recovery.
                      required:
                      - type
                      - suggestedType
                      type: object
                      properties:
                        type:
                          description: The type of recovery that is carried out.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                        suggestedType:
                          description: The type that would be carried out without an override.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                    state:
                      description: How far the recovery is.
                      enum:
                      - waiting-approval
                      - missing-firmware
                      - blocked
                      - draining
                      - in-progress
                      - succeeded
                      - failed
                      type: string
                    stateMessage:
                      description: What the recovery waits for, or why it failed.
                      maxLength: 200
                      type: string
                    approvalId:
                      description: The ID of the approval for this attempt.
                      maxLength: 253
                      type: string
                    approvalMatchedAt:
                      description: When that approval was matched to the event.
                      maxLength: 253
                      type: string
                    imageVerifyGeneration:
                      description: The plan's generation when the images were tried.
                      type: integer
                    drainStartedAt:
                      description: When the node was cordoned.
                      maxLength: 253
                      type: string
                    podsBlockingDrain:
                      description: Up to ten of the pods that the drain waits for.
                      items:
                        maxLength: 317
                        type: string
                      maxItems: 10
                      type: array
                    claimsBlockingReset:
                      description: Up to ten of the ResourceClaims that still have the GPU.
                      items:
                        maxLength: 317
                        type: string
                      maxItems: 10
                      type: array
                    jobName:
                      description: The Job of this attempt.
                      maxLength: 253
                      type: string
                    pastJobs:
                      description: The Jobs of the last attempts that failed.
                      items:
                        maxLength: 253
                        type: string
                      maxItems: 10
                      type: array
                    retryCount:
                      default: 0
                      description: How many attempts have failed.
                      type: integer
                    lastUpdated:
                      description: When the state last changed.
                      maxLength: 253
                      type: string
                maxItems: 1000
                type: array

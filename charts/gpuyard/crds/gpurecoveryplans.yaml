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
              message: is needed for Intel's cards
              rule: self.defaultResetType == 'nvidia' || has(self.xpuSmi)
            properties:
              deviceId:
                description: The model. Of two plans that match a card, the older counts.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              subDeviceId:
                description: Only cards with this PCI subsystem device ID.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              subVendorId:
                description: Only cards with this PCI subsystem vendor ID.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              defaultResetType:
                description: '`nvidia` makes it a plan for NVIDIA''s cards, which `nvidia-smi --gpu-reset` resets.'
                enum:
                - slot
                - amc
                - sbr
                - nvidia
                type: string
              maxRetries:
                default: 3
                description: After that, only an approval by the event's ID helps.
                maximum: 100
                minimum: 0
                type: integer
              xpuSmi:
                required:
                - image
                type: object
                properties:
                  image:
                    description: With `xpu-smi` and a shell.
                    maxLength: 512
                    minLength: 1
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  pullPolicy:
                    default: IfNotPresent
                    description: For that image.
                    enum:
                    - Always
                    - IfNotPresent
                    - Never
                    type: string
                  insecureSkipTLSVerify:
                    description: Accepted. Images are pulled by the nodes, under their own settings.
                    type: boolean
              firmware:
                required:
                - source
                - file
                type: object
                properties:
                  source:
                    type: object
                    properties:
                      containerSource:
                        required:
                        - name
                        type: object
                        properties:
                          name:
                            description: With the file under `/fwupdate`, and a shell.
                            maxLength: 512
                            minLength: 1
                            pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                            type: string
                          insecureSkipTLSVerify:
                            description: Accepted.
                            type: boolean
                      volumeSource:
                        required:
                        - name
                        type: object
                        properties:
                          name:
                            description: Accepted, and not used.
                            maxLength: 253
                            type: string
                  file:
                    description: For a reflash.
                    maxLength: 253
                    pattern: ^[a-zA-Z0-9_][a-zA-Z0-9._-]*$
                    type: string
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
                  enable:
                    default: true
                    description: Evict the pods that have that vendor's GPUs on the node. Off waits for them.
                    type: boolean
                  timeoutSeconds:
                    default: 300
                    description: Then the attempt fails. 0 waits for ever.
                    maximum: 2592000
                    minimum: 0
                    type: integer
                  namespacesToSkip:
                    description: Their pods are waited for, and never evicted.
                    items:
                      maxLength: 63
                      pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?)$
                      type: string
                    maxItems: 64
                    type: array
                    x-kubernetes-list-type: set
              timeouts:
                type: object
                properties:
                  resetSeconds:
                    default: 300
                    description: For the Job. The GPU then has 60 s to show that it is healthy.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                  reflashSeconds:
                    default: 600
                    description: The same.
                    maximum: 2592000
                    minimum: 1
                    type: integer
              skipImageVerification:
                default: false
                description: Otherwise the images are tried on the node before it is cordoned.
                type: boolean
              tolerations:
                description: Accepted. The Jobs tolerate everything.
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
                description: Nothing is reset without one.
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
                      description: Filled in if it is unset.
                      maxLength: 63
                      minLength: 1
                      type: string
                    eventId:
                      description: One event, even if its retries are spent.
                      maxLength: 253
                      type: string
                    selector:
                      type: object
                      properties:
                        recoveryType:
                          description: Only events for which this is suggested.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                        nodeName:
                          description: Only on this node.
                          maxLength: 253
                          type: string
                        nodeSelector:
                          additionalProperties:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                            type: string
                          description: Only on nodes with these labels.
                          maxProperties: 32
                          type: object
                          x-kubernetes-validations:
                          - message: every key must be a valid label key
                            rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                    override:
                      required:
                      - recoveryType
                      type: object
                      properties:
                        recoveryType:
                          description: In place of the suggested one.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                    persistent:
                      default: false
                      description: Also for later events and retries.
                      type: boolean
                    consumed:
                      default: false
                      description: Set once any other has been used.
                      type: boolean
                    comment:
                      description: For people.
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
                description: '`error` if retries are spent or firmware is missing.'
                enum:
                - idle
                - active
                - error
                type: string
              messages:
                description: The last things that happened, oldest first.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 50
                type: array
              events:
                description: One for each GPU that needs recovery.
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
                      description: As `evt-<node>-<type>-<slot>`.
                      maxLength: 253
                      type: string
                    nodeName:
                      description: Where.
                      maxLength: 253
                      type: string
                    gpuBDF:
                      description: The slot.
                      maxLength: 253
                      type: string
                    reason:
                      description: '`gpu-wedged`, `survivability-mode` or `gpu-reset-required`.'
                      maxLength: 253
                      type: string
                    recoveryType:
                      required:
                      - type
                      - suggestedType
                      type: object
                      properties:
                        type:
                          description: What is done.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                        suggestedType:
                          description: What would be done with no override.
                          enum:
                          - slot
                          - amc
                          - sbr
                          - reflash
                          - nvidia
                          type: string
                    state:
                      description: How far it is.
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
                      description: Why.
                      maxLength: 200
                      type: string
                    approvalId:
                      description: The approval of this attempt.
                      maxLength: 253
                      type: string
                    approvalMatchedAt:
                      description: When it was found.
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
                      description: Ten at most.
                      items:
                        maxLength: 317
                        type: string
                      maxItems: 10
                      type: array
                    claimsBlockingReset:
                      description: The same.
                      items:
                        maxLength: 317
                        type: string
                      maxItems: 10
                      type: array
                    jobName:
                      description: Of this attempt.
                      maxLength: 253
                      type: string
                    pastJobs:
                      description: Of the last ones that failed.
                      items:
                        maxLength: 253
                        type: string
                      maxItems: 10
                      type: array
                    retryCount:
                      default: 0
                      description: How many have failed.
                      type: integer
                    lastUpdated:
                      description: When the state last changed.
                      maxLength: 253
                      type: string
                maxItems: 1000
                type: array

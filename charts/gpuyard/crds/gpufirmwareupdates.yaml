# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpufirmwareupdates.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPUFirmwareUpdate
    plural: gpufirmwareupdates
    shortNames:
    - gpufw
    singular: gpufirmwareupdate
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Device
      type: string
      jsonPath: .spec.pciDeviceID
    - name: Method
      type: string
      jsonPath: .spec.updateMethod
    - name: State
      type: string
      jsonPath: .status.state
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.messages[0]
      priority: 1
    schema:
      openAPIV3Schema:
        description: A firmware update of Intel GPUs.
        type: object
        required:
        - spec
        x-kubernetes-validations:
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.updateMethod) ? has(oldSelf.spec.updateMethod) && self.spec.updateMethod
            == oldSelf.spec.updateMethod : !has(oldSelf.spec.updateMethod))'
          message: updateMethod cannot change while the update runs
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.nodeSelector) ? has(oldSelf.spec.nodeSelector) && self.spec.nodeSelector
            == oldSelf.spec.nodeSelector : !has(oldSelf.spec.nodeSelector))'
          message: nodeSelector cannot change while the update runs
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.updaterImage) ? has(oldSelf.spec.updaterImage) && self.spec.updaterImage
            == oldSelf.spec.updaterImage : !has(oldSelf.spec.updaterImage))'
          message: updaterImage cannot change while the update runs
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.pciDeviceID) ? has(oldSelf.spec.pciDeviceID) && self.spec.pciDeviceID
            == oldSelf.spec.pciDeviceID : !has(oldSelf.spec.pciDeviceID))'
          message: pciDeviceID cannot change while the update runs
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.content) ? has(oldSelf.spec.content) && self.spec.content == oldSelf.spec.content
            : !has(oldSelf.spec.content))'
          message: content cannot change while the update runs
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.amcCredentialsSecret) ? has(oldSelf.spec.amcCredentialsSecret)
            && self.spec.amcCredentialsSecret == oldSelf.spec.amcCredentialsSecret : !has(oldSelf.spec.amcCredentialsSecret))'
          message: amcCredentialsSecret cannot change while the update runs
        - rule: '!(oldSelf.?status.?state.orValue('''') in [''draining'', ''updating'', ''canary_done'', ''cleanup'',
            ''error_cleanup'']) || (has(self.spec.updateTaint) ? has(oldSelf.spec.updateTaint) && self.spec.updateTaint
            == oldSelf.spec.updateTaint : !has(oldSelf.spec.updateTaint))'
          message: updateTaint cannot change while the update runs
        properties:
          spec:
            required:
            - updateMethod
            - updaterImage
            - content
            - pciDeviceID
            type: object
            x-kubernetes-validations:
            - fieldPath: .amcCredentialsSecret
              message: is needed for a file of type AMC
              rule: self.?amcCredentialsSecret.orValue('') != '' || self.content.files.all(f, f.type != 'AMC')
            properties:
              updateMethod:
                description: '`canary` flashes one node first. `direct` starts on as many nodes as the disruption
                  budget allows.'
                enum:
                - canary
                - direct
                type: string
              updaterImage:
                description: An image that has `xpu-smi`.
                maxLength: 512
                minLength: 1
                pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                type: string
              content:
                description: The firmware to flash.
                required:
                - containerImage
                - files
                type: object
                x-kubernetes-validations:
                - fieldPath: .containerImage
                  message: must be pinned by digest if any file has a checksum
                  rule: self.containerImage.contains('@sha256:') || self.files.all(file, !has(file.checksum))
                properties:
                  containerImage:
                    description: An image that has a shell, and the files and `update.sh` under `/fwupdate`.
                    maxLength: 512
                    minLength: 1
                    pattern: ^((([A-Za-z0-9]+([.-]+[A-Za-z0-9]+)*|\[[0-9a-f:]+\])(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}(@[a-z0-9]+:[0-9a-f]{32,128})?|@[a-z0-9]+:[0-9a-f]{32,128})?|)$
                    type: string
                  files:
                    description: The files to flash, in this order.
                    items:
                      required:
                      - type
                      - filename
                      type: object
                      properties:
                        type:
                          description: The kind of firmware, as `xpu-smi` names it.
                          enum:
                          - GFX
                          - GFX_DATA
                          - GFX_CODE_DATA
                          - GFX_PSCBIN
                          - AMC
                          - FAN_TABLE
                          - VR_CONFIG
                          - OPROM_CODE
                          - OPROM_DATA
                          type: string
                        filename:
                          description: The file's name under `/fwupdate` in the content image.
                          maxLength: 253
                          pattern: ^[a-zA-Z0-9_][a-zA-Z0-9._-]*$
                          type: string
                        checksum:
                          description: The file's SHA-256. It is checked before any node is touched, and again on
                            each node.
                          maxLength: 71
                          pattern: ^sha256:[0-9a-f]{64}$
                          type: string
                    maxItems: 16
                    minItems: 1
                    type: array
                    x-kubernetes-list-map-keys:
                    - filename
                    x-kubernetes-list-type: map
              pciDeviceID:
                description: The PCI device ID of the GPUs to flash. Only nodes that have such a GPU are touched.
                maxLength: 16
                pattern: ^(0x[0-9a-f]{4})$
                type: string
              nodeSelector:
                additionalProperties:
                  maxLength: 63
                  pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                  type: string
                description: Of the nodes that have such a GPU, flash only those with these labels.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: every key must be a valid label key
                  rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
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
              imagePullSecret:
                description: A Secret, in the controller's namespace, with which the images are pulled.
                maxLength: 253
                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                type: string
              updateTaint:
                default: gpufirmware-update
                description: The key of a `NoSchedule` taint that a node has, beside its cordon, while it is updated.
                maxLength: 317
                pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                type: string
              amcCredentialsSecret:
                description: A Secret, in the controller's namespace, with the `username` and `password` of the
                  card's management controller (AMC).
                maxLength: 253
                pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*|)$
                type: string
              holdAfterCanary:
                default: false
                description: Wait after the canary node, until this is set back to false.
                type: boolean
              insecureSkipTLSVerify:
                description: This field is accepted and has no effect, because the nodes pull the images under their
                  own settings.
                type: boolean
              podDeletion:
                description: Which of the pods that use a node's GPUs may be evicted.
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
              drainTimeoutSeconds:
                default: 0
                description: How long those pods have to end. The node's update then fails. 0 waits for ever.
                maximum: 2592000
                minimum: 0
                type: integer
              timeoutSeconds:
                default: 3600
                description: How long the Job that flashes a node may run.
                maximum: 2592000
                minimum: 1
                type: integer
          status:
            type: object
            properties:
              state:
                default: ''
                description: How far the update is. It is empty while the content is checked.
                enum:
                - ''
                - draining
                - updating
                - canary_done
                - cleanup
                - error_cleanup
                - completed
                - error
                type: string
              revision:
                description: A digest of the spec that this status describes.
                maxLength: 253
                type: string
              messages:
                description: What blocks each node, and what has failed.
                items:
                  maxLength: 1024
                  type: string
                maxItems: 50
                type: array
              nodeInfos:
                description: The update's nodes, by how far they are.
                type: object
                properties:
                  allNodes:
                    description: The nodes of the update. They are chosen once, at its start.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array
                  pendingNodes:
                    description: The nodes that have not been touched yet.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array
                  drainingNodes:
                    description: The nodes that are cordoned, and whose GPUs are being drained.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array
                  updatingNodes:
                    description: The nodes that are being flashed or validated.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array
                  completedNodes:
                    description: The nodes that are done.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array
                  errorNodes:
                    description: The nodes whose update has failed. They have been uncordoned.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array
                  jobs:
                    description: The Jobs that flash the nodes. They are deleted with this object.
                    items:
                      maxLength: 253
                      type: string
                    maxItems: 5000
                    type: array

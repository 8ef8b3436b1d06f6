# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuclasses.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: GPUClass
    plural: gpuclasses
    shortNames:
    - gpucls
    singular: gpuclass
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
    - name: GPUs
      type: integer
      jsonPath: .status.matchingPhysicalGPUCount
    - name: DeviceClasses
      type: string
      jsonPath: .status.deviceClassNames
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A pool of PhysicalGPUs, selected by label, for which DeviceClasses are generated.
        type: object
        x-kubernetes-validations:
        - rule: self.metadata.name.matches('^[a-z0-9-]{1,32}$')
          message: the name may have 32 characters at most, and no dot
        properties:
          spec:
            description: Which GPUs are in the class, and which of their partitions and sharing modes get a DeviceClass.
            type: object
            properties:
              selector:
                description: Selects PhysicalGPUs by their labels. An empty or unset selector selects every GPU
                  except the integrated ones.
                type: object
                properties:
                  matchLabels:
                    additionalProperties:
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                      type: string
                    description: Labels that a PhysicalGPU must have, each with exactly this value.
                    maxProperties: 32
                    type: object
                    x-kubernetes-validations:
                    - message: every key must be a valid label key
                      rule: self.all(key, key.matches('^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'))
                  matchExpressions:
                    description: Requirements that a PhysicalGPU's labels must all meet, in addition to `matchLabels`.
                    items:
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .values
                        message: In and NotIn need values, and Exists and DoesNotExist take none
                        rule: (self.operator in ['In', 'NotIn']) == (size(self.?values.orValue([])) > 0)
                      properties:
                        key:
                          description: The key of a PhysicalGPU label.
                          maxLength: 317
                          pattern: ^(([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)$
                          type: string
                        operator:
                          description: How the label is compared with `values`, as in any Kubernetes label selector.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The label values to compare with. `In` and `NotIn` need them, and the other
                            operators take none.
                          items:
                            maxLength: 63
                            pattern: ^([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?|)$
                            type: string
                          maxItems: 1024
                          type: array
                    maxItems: 32
                    type: array
              partitionFilter:
                description: Limits which partition profiles get a DeviceClass. Profiles are named as in a PhysicalGPU's
                  `partitionSupport.profiles`.
                type: object
                properties:
                  allow:
                    description: The only names that get a DeviceClass. An empty or unset list allows every name.
                    items:
                      maxLength: 63
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  deny:
                    description: The names that get no DeviceClass, even if `allow` lists them.
                    items:
                      maxLength: 63
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
              sharingFilter:
                description: Limits which sharing modes get a DeviceClass. The modes are `time-slicing` and `mps`,
                  as in a PhysicalGPU's `gpuyard.dev/sharing.*` labels.
                type: object
                properties:
                  allow:
                    description: The only names that get a DeviceClass. An empty or unset list allows every name.
                    items:
                      maxLength: 63
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  deny:
                    description: The names that get no DeviceClass, even if `allow` lists them.
                    items:
                      maxLength: 63
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
          status:
            description: How many GPUs are in the class, and which DeviceClasses were generated for it.
            type: object
            properties:
              matchingPhysicalGPUCount:
                description: The number of PhysicalGPUs that the selector matches, whatever their state.
                type: integer
              deviceClassNames:
                description: The names of the DeviceClasses that were generated for this GPUClass.
                items:
                  maxLength: 253
                  type: string
                maxItems: 256
                type: array
              conditions:
                description: The condition `Ready` says whether the DeviceClasses are up to date, with the reason
                  `Reconciled` or `Failed`. It says nothing about the health of any GPU.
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

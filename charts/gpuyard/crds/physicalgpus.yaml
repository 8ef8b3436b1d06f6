# Made by `make generate`; do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: physicalgpus.gpuyard.dev
spec:
  group: gpuyard.dev
  scope: Cluster
  names:
    kind: PhysicalGPU
    plural: physicalgpus
    shortNames:
    - pgpu
    singular: physicalgpu
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Node
      type: string
      jsonPath: .status.nodeInfo.nodeName
    - name: Model
      type: string
      jsonPath: .status.capabilities.productName
    - name: Serial
      type: string
      jsonPath: .status.identity.serial
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: State
      type: string
      jsonPath: .status.driverBinding.managementState
    - name: Cordoned
      type: string
      jsonPath: .status.conditions[?(@.type=="Cordoned")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Vendor
      type: string
      jsonPath: .status.capabilities.vendor
      priority: 1
    - name: Slot
      type: string
      jsonPath: .status.pciInfo.address
      priority: 1
    - name: InUse
      type: string
      jsonPath: .status.conditions[?(@.type=="InUse")].status
      priority: 1
    - name: UUID
      type: string
      jsonPath: .status.currentState.gpuUUID
      priority: 1
    - name: Chassis
      type: string
      jsonPath: .status.identity.chassisSerial
      priority: 1
    - name: Driver
      type: string
      jsonPath: .status.driverBinding.driver
      priority: 1
    - name: Version
      type: string
      jsonPath: .status.currentState.driverVersion
      priority: 1
    - name: Warning
      type: string
      jsonPath: .status.warnings[0].kind
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    selectableFields:
    - jsonPath: .status.nodeInfo.nodeName
    - jsonPath: .status.phase
    - jsonPath: .status.identity.serial
    - jsonPath: .status.identity.chassisSerial
    - jsonPath: .status.currentState.gpuUUID
    schema:
      openAPIV3Schema:
        description: One PCI slot of one node, and the GPU in it. A PhysicalGPU names no pod or claim.
        type: object
        properties:
          spec:
            description: A PhysicalGPU has no settings, so this is empty.
            type: object
          status:
            description: What the node's agent has found in this PCI slot. A value that is unknown is left out.
            type: object
            properties:
              phase:
                description: A one-word summary of the GPU's state, which the controller derives from the conditions.
                enum:
                - Pending
                - Initializing
                - Ready
                - Reconfiguring
                - Failed
                - Lost
                - Passthrough
                type: string
              message:
                description: An explanation of the phase, for a person to read. Programs must not parse it.
                maxLength: 1024
                type: string
              conditions:
                description: The GPU's state in detail, as a list of meta/v1 Conditions.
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
              faults:
                description: The GPU's current faults, oldest first. A GPU that is lost or hung shows that only
                  in its conditions.
                items:
                  required: &id001
                  - id
                  - kind
                  - message
                  - since
                  type: object
                  properties:
                    id:
                      description: The ID of the fault. To clear the fault, put this ID in the annotation `gpuyard.dev/clear-faults`.
                      maxLength: 253
                      type: string
                    kind:
                      description: The kind of fault, such as `Xid` or `CoreTemperature`.
                      maxLength: 253
                      type: string
                    xid:
                      description: The number of the NVIDIA Xid error, if the fault's kind is `Xid`.
                      type: integer
                    device:
                      description: The one MIG device that the fault affects. It is absent if the fault affects
                        the whole GPU.
                      maxLength: 253
                      type: string
                    message:
                      description: A description of the fault, for a person to read.
                      maxLength: 1024
                      type: string
                    since:
                      description: When the fault was first seen.
                      maxLength: 253
                      type: string
                    action:
                      description: 'The advised action: `Validate`, `Inspect`, `Reset`, `Reboot`, `Reflash`, `Replace`
                        or `None`.'
                      maxLength: 253
                      type: string
                    evidence:
                      description: The kernel's line or the readings that show the fault. It names no process.
                      maxLength: 512
                      type: string
                    origin:
                      description: The `node/slot` in which the fault began, if it has followed its card here.
                      maxLength: 320
                      type: string
                maxItems: 32
                type: array
              warnings:
                description: The GPU's current warnings, oldest first. A GPU with warnings stays in service, and
                  is offered last.
                items:
                  required: *id001
                  type: object
                  properties:
                    id:
                      description: The ID of the fault. To clear the fault, put this ID in the annotation `gpuyard.dev/clear-faults`.
                      maxLength: 253
                      type: string
                    kind:
                      description: The kind of fault, such as `Xid` or `CoreTemperature`.
                      maxLength: 253
                      type: string
                    xid:
                      description: The number of the NVIDIA Xid error, if the fault's kind is `Xid`.
                      type: integer
                    device:
                      description: The one MIG device that the fault affects. It is absent if the fault affects
                        the whole GPU.
                      maxLength: 253
                      type: string
                    message:
                      description: A description of the fault, for a person to read.
                      maxLength: 1024
                      type: string
                    since:
                      description: When the fault was first seen.
                      maxLength: 253
                      type: string
                    action:
                      description: 'The advised action: `Validate`, `Inspect`, `Reset`, `Reboot`, `Reflash`, `Replace`
                        or `None`.'
                      maxLength: 253
                      type: string
                    evidence:
                      description: The kernel's line or the readings that show the fault. It names no process.
                      maxLength: 512
                      type: string
                    origin:
                      description: The `node/slot` in which the fault began, if it has followed its card here.
                      maxLength: 320
                      type: string
                maxItems: 32
                type: array
              nodeInfo:
                description: Facts about the node that the GPU is in.
                type: object
                properties:
                  nodeName:
                    description: The name of the node on which the GPU was found.
                    maxLength: 253
                    type: string
                  bareMetal:
                    description: Whether the node's CPU reports no hypervisor. It is absent where the agent cannot
                      tell.
                    type: boolean
                  machine:
                    description: The product name of the node's hardware.
                    maxLength: 253
                    type: string
                  os:
                    description: The node's operating system, as `ID` and `VERSION_ID` from its os-release file,
                      such as `ubuntu 24.04`.
                    maxLength: 253
                    type: string
                  kernel:
                    description: The release of the node's kernel.
                    maxLength: 253
                    type: string
                  bootID:
                    description: The ID of the node's boot in which the agent wrote this status.
                    maxLength: 253
                    type: string
                  notices:
                    description: Features or settings that the agent needs, and that the node or the cluster lacks.
                    items:
                      required:
                      - reason
                      - message
                      type: object
                      properties:
                        reason:
                          description: The reason of the Event that reported this problem, such as `CDIDisabled`.
                          maxLength: 253
                          type: string
                        message:
                          description: What is missing, and how to fix it.
                          maxLength: 1024
                          type: string
                    maxItems: 16
                    type: array
                  gpuCount:
                    description: The number of PhysicalGPUs that the node has.
                    type: integer
                  revision:
                    description: Identifies one update of the node's PhysicalGPUs. They all have the same value
                      once the agent has written that update to each of them.
                    maxLength: 253
                    type: string
              identity:
                description: The serial numbers by which the GPU can be recognized.
                type: object
                properties:
                  of:
                    description: '`Card` if the GPU has a serial or a UUID. `Slot` if it has neither, in which case
                      a swap for a card of the same model goes unnoticed.'
                    enum:
                    - Card
                    - Slot
                    type: string
                  serial:
                    description: The serial number of the board. Two GPUs on one board have the same serial.
                    maxLength: 253
                    type: string
                  chassisSerial:
                    description: The serial number of the chassis. Several nodes may be in one chassis.
                    maxLength: 253
                    type: string
              pciInfo:
                description: Where the GPU is on the PCI bus, and its PCI IDs.
                type: object
                properties:
                  address:
                    description: The GPU's PCI address, such as `0000:3b:00.0`.
                    maxLength: 253
                    type: string
                  class:
                    description: The GPU's PCI class.
                    type: object
                    properties:
                      code:
                        description: The PCI base class and subclass in hexadecimal, such as `0302`.
                        maxLength: 4
                        pattern: ^[0-9a-f]{4}$
                        type: string
                  vendor:
                    description: The GPU's PCI vendor.
                    type: object
                    properties:
                      id:
                        description: The PCI ID as four hexadecimal digits, without `0x`.
                        maxLength: 4
                        pattern: ^[0-9a-f]{4}$
                        type: string
                  device:
                    description: The GPU's PCI device, which identifies its model.
                    type: object
                    properties:
                      id:
                        description: The PCI ID as four hexadecimal digits, without `0x`.
                        maxLength: 4
                        pattern: ^[0-9a-f]{4}$
                        type: string
                  subsystemVendor:
                    description: The PCI subsystem vendor, which is the maker of the board.
                    type: object
                    properties:
                      id:
                        description: The PCI ID as four hexadecimal digits, without `0x`.
                        maxLength: 4
                        pattern: ^[0-9a-f]{4}$
                        type: string
                  subsystemDevice:
                    description: The PCI subsystem device, which identifies the board.
                    type: object
                    properties:
                      id:
                        description: The PCI ID as four hexadecimal digits, without `0x`.
                        maxLength: 4
                        pattern: ^[0-9a-f]{4}$
                        type: string
                  root:
                    description: The PCIe root complex that the GPU is attached to.
                    maxLength: 253
                    type: string
                  numaNode:
                    description: The GPU's NUMA node, as the kernel numbers it.
                    type: integer
              capabilities:
                description: What the GPU is, and what it can do.
                type: object
                properties:
                  vendor:
                    description: The GPU's vendor, such as `nvidia` or `intel`.
                    maxLength: 253
                    type: string
                  productName:
                    description: The GPU's product name, as the driver spells it.
                    maxLength: 253
                    type: string
                  architecture:
                    description: The GPU's architecture, such as `Hopper`.
                    maxLength: 253
                    type: string
                  computeAPI:
                    description: The API through which programs compute on the GPU, such as `CUDA` or `oneAPI`.
                    maxLength: 253
                    type: string
                  computeCapability:
                    description: The CUDA compute capability. Only NVIDIA GPUs have one.
                    maxLength: 253
                    type: string
                  memoryMiB:
                    description: The GPU's total memory, in MiB.
                    type: integer
                  powerLimitMinW:
                    description: The lowest power limit that can be set, in watts.
                    type: integer
                  powerLimitMaxW:
                    description: The highest power limit that can be set, in watts.
                    type: integer
                  partitionSupport:
                    description: Whether and how the GPU can be partitioned.
                    required:
                    - supported
                    type: object
                    properties:
                      supported:
                        description: Whether the GPU can be partitioned. It is also `false` until the GPU has first
                          responded.
                        type: boolean
                      technology:
                        description: 'How the GPU is partitioned: `MIG` or `SR-IOV`.'
                        maxLength: 253
                        type: string
                      totalSlices:
                        description: The number of compute slices in the whole GPU. For SR-IOV, the largest number
                          of virtual functions.
                        type: integer
                      switchable:
                        description: Whether partitioning can be turned on and off without a reset of the GPU.
                        type: boolean
                      profiles:
                        description: The partition profiles that the driver lists for this GPU.
                        items:
                          type: object
                          properties:
                            name:
                              description: The name of the partition profile, such as `1g.10gb` for MIG or `vf`
                                for SR-IOV.
                              maxLength: 253
                              type: string
                            profileID:
                              description: The driver's ID for this profile.
                              type: integer
                            memoryMiB:
                              description: The memory of one instance of this profile, in MiB.
                              type: integer
                            sliceCount:
                              description: The number of the GPU's compute slices that one instance of this profile
                                takes.
                              type: integer
                            maxInstances:
                              description: The largest number of instances of this profile that fit on one GPU.
                              type: integer
                            resources:
                              additionalProperties:
                                type: integer
                              description: The number of each hardware unit, such as `multiprocessors`, in one instance
                                of this profile.
                              maxProperties: 32
                              type: object
                            starts:
                              description: The memory slices at which an instance of this profile can start.
                              items:
                                type: integer
                              maxItems: 64
                              type: array
                            size:
                              description: The number of memory slices that one instance of this profile takes.
                              type: integer
                        maxItems: 64
                        type: array
              currentState:
                description: How the GPU is configured now. If the GPU does not respond, this is its last known
                  state.
                type: object
                properties:
                  gpuUUID:
                    description: The GPU's UUID, as the driver reports it.
                    maxLength: 253
                    type: string
                  driverVersion:
                    description: The version of the GPU's driver, as the driver spells it.
                    maxLength: 253
                    type: string
                  computeAPIVersion:
                    description: The highest version of the compute API, such as CUDA, that the driver supports.
                    maxLength: 253
                    type: string
                  powerLimitCurrentW:
                    description: The power limit that has been set, in watts.
                    type: integer
                  powerLimitEnforcedW:
                    description: The power limit that the GPU enforces, in watts.
                    type: integer
                  partition:
                    description: How the GPU is partitioned now.
                    type: object
                    properties:
                      mode:
                        description: '`MIG` or `SR-IOV` if partitioning is turned on, and otherwise `None`.'
                        maxLength: 253
                        type: string
                      instances:
                        description: The MIG instances that exist on the GPU.
                        items:
                          required:
                          - profile
                          - start
                          type: object
                          properties:
                            profile:
                              description: The name of the instance's MIG profile.
                              maxLength: 253
                              type: string
                            start:
                              description: The first memory slice of the instance.
                              type: integer
                            uuid:
                              description: The UUID of the MIG device. It is absent while the instance is only partly
                                created.
                              maxLength: 253
                              type: string
                            computeSlices:
                              description: The number of compute slices of this device. It is set only if the instance
                                was split by hand into several devices.
                              type: integer
                            inUse:
                              description: Whether a pod is using this instance.
                              type: boolean
                        maxItems: 64
                        type: array
                      virtualFunctions:
                        description: The PCI addresses of the GPU's SR-IOV virtual functions.
                        items:
                          maxLength: 253
                          type: string
                        maxItems: 256
                        type: array
                      layout:
                        description: The name of the GPUPartitionLayout that the GPU follows, or the node label
                          that it follows, as `key=value`.
                        maxLength: 253
                        type: string
                      layoutGeneration:
                        description: The `metadata.generation` of the GPUPartitionLayout that the GPU follows.
                        type: integer
                  sharing:
                    description: How the GPU is shared among claims. It is absent if the GPU is not shared.
                    type: object
                    properties:
                      shares:
                        description: The number of claims that can use each device, if the GPU is shared by count.
                        type: integer
                      memoryMiB:
                        description: The memory of one share in MiB, if the GPU's layout shares it by memory.
                        type: integer
                      byDevicePluginConfig:
                        description: Whether the node's device plugin config asks for the sharing, and not a GPUPartitionLayout.
                          If that config shares the GPU's MIG instances unequally, `shares` is the number for the
                          first shared one.
                        type: boolean
                  devicePluginConfig:
                    description: The device plugin config that the node follows. While the one that the node's label
                      names is unusable, this is the last usable one, and `nodeInfo.notices` says why.
                    required:
                    - name
                    type: object
                    properties:
                      name:
                        description: The config's key in the ConfigMap that the policy's `nvidia.devicePluginConfigMap`
                          names.
                        maxLength: 253
                        type: string
                      migStrategy:
                        description: The node's MIG strategy. It is absent if the config leaves that to the policy.
                        enum:
                        - none
                        - single
                        - mixed
                        type: string
                      replicas:
                        additionalProperties:
                          type: integer
                        description: The number of replicas of each device, by the extended resource that it would
                          have unshared.
                        maxProperties: 64
                        type: object
                      renameByDefault:
                        description: Whether `.shared` is appended to the names of the shared resources.
                        type: boolean
                      failRequestsGreaterThanOne:
                        description: Whether a container that asks for more than one replica is refused.
                        type: boolean
                      packed:
                        description: Whether the device plugin prefers the replicas of the most used device, and
                          not of the least used.
                        type: boolean
                  passthroughOnly:
                    description: Whether the GPU's layout reserves it for passthrough to virtual machines.
                    type: boolean
                  firmware:
                    additionalProperties:
                      maxLength: 253
                      type: string
                    description: 'The version of each firmware component: `vbios`, `inforom` and `gsp` for NVIDIA,
                      and `gsc` for Intel.'
                    maxProperties: 32
                    type: object
                  hostDriver:
                    description: Whether NVIDIA's user-space driver is installed on the host itself, as opposed
                      to in a driver container.
                    type: boolean
                  linkGroup:
                    description: An ID that is the same on all the GPUs that NVLink connects to each other.
                    maxLength: 253
                    type: string
                  fabricClique:
                    description: The clique of the NVLink fabric that the GPU belongs to, if it is on a fabric.
                    maxLength: 253
                    type: string
                  virtual:
                    description: Whether the GPU is a virtual GPU (vGPU).
                    type: boolean
              driverBinding:
                description: Which kernel driver is bound to the GPU, and whether gpuyard manages it.
                type: object
                properties:
                  driver:
                    description: The kernel driver that is bound to the GPU. It is empty if none is bound.
                    maxLength: 253
                    type: string
                  mode:
                    description: What the bound kernel driver is for. This does not say how a pod gets the GPU.
                    enum:
                    - Compute
                    - Passthrough
                    - Unbound
                    - Unknown
                    type: string
                  managementState:
                    description: Whether gpuyard manages the GPU. It names no pod or claim.
                    enum:
                    - Managed
                    - Excluded
                    - Orphaned
                    - Unclaimed
                    - Unknown
                    type: string

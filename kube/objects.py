"""The fields of Kubernetes' objects that gpuyard reads, under the API's own names.

These are TypedDicts, so they describe the plain JSON that the client returns and cost nothing at run time.
Every key is optional, because the server omits empty fields. Nested parts that we only copy or write are
left as `Json`.
"""

from typing import TypedDict, TypeVar

from gpuyard.api.json_types import Json


class OwnerReference(TypedDict, total=False):
    apiVersion: str
    kind: str
    name: str
    uid: str
    controller: bool


class ObjectMeta(TypedDict, total=False):
    name: str
    generateName: str
    namespace: str
    uid: str
    resourceVersion: str
    generation: int
    creationTimestamp: str
    deletionTimestamp: str
    deletionGracePeriodSeconds: int
    labels: dict[str, str]
    annotations: dict[str, str]
    finalizers: list[str]
    ownerReferences: list[OwnerReference]
    managedFields: list[Json]


class KubeObject(TypedDict, total=False):
    apiVersion: str
    kind: str
    metadata: ObjectMeta


ObjectT = TypeVar("ObjectT", bound=KubeObject)
ObjectT_co = TypeVar("ObjectT_co", bound=KubeObject, covariant=True)


class GenericObject(KubeObject, total=False):
    """A custom resource, whose model reads `spec` and `status`, or a kind of which we read little."""

    spec: Json
    status: Json


class Condition(TypedDict, total=False):
    type: str
    status: str
    reason: str
    message: str
    observedGeneration: int
    lastTransitionTime: str


class Taint(TypedDict, total=False):
    key: str
    value: str
    effect: str
    timeAdded: str


class Toleration(TypedDict, total=False):
    key: str
    operator: str
    value: str
    effect: str
    tolerationSeconds: int


class NodeSpec(TypedDict, total=False):
    providerID: str
    unschedulable: bool
    taints: list[Taint]


class NodeSystemInfo(TypedDict, total=False):
    architecture: str
    bootID: str
    containerRuntimeVersion: str
    kernelVersion: str
    kubeletVersion: str
    machineID: str
    operatingSystem: str
    osImage: str
    systemUUID: str


class NodeStatus(TypedDict, total=False):
    addresses: list[dict[str, str]]
    allocatable: dict[str, str]
    capacity: dict[str, str]
    conditions: list[Condition]
    nodeInfo: NodeSystemInfo
    runtimeHandlers: list[Json]


class Node(KubeObject, total=False):
    spec: NodeSpec
    status: NodeStatus


class ResourceRequirements(TypedDict, total=False):
    limits: dict[str, str]
    requests: dict[str, str]
    claims: list[dict[str, str]]


class Container(TypedDict, total=False):
    name: str
    image: str
    command: list[str]
    args: list[str]
    env: list[Json]
    ports: list[Json]
    resources: ResourceRequirements
    restartPolicy: str
    securityContext: Json
    volumeMounts: list[Json]


class PodResourceClaim(TypedDict, total=False):
    name: str
    resourceClaimName: str
    resourceClaimTemplateName: str


class PodSpec(TypedDict, total=False):
    affinity: Json
    containers: list[Container]
    hostNetwork: bool
    hostUsers: bool
    imagePullSecrets: list[dict[str, str]]
    initContainers: list[Container]
    nodeName: str
    nodeSelector: dict[str, str]
    priorityClassName: str
    resourceClaims: list[PodResourceClaim]
    runtimeClassName: str
    schedulingGates: list[dict[str, str]]
    securityContext: Json
    serviceAccountName: str
    terminationGracePeriodSeconds: int
    tolerations: list[Toleration]
    volumes: list[Json]


class ContainerStateWaiting(TypedDict, total=False):
    reason: str
    message: str


class ContainerStateTerminated(TypedDict, total=False):
    exitCode: int
    reason: str
    message: str
    startedAt: str
    finishedAt: str


class ContainerState(TypedDict, total=False):
    waiting: ContainerStateWaiting
    running: dict[str, str]
    terminated: ContainerStateTerminated


class ContainerStatus(TypedDict, total=False):
    name: str
    image: str
    imageID: str
    ready: bool
    started: bool
    restartCount: int
    state: ContainerState
    lastState: ContainerState
    allocatedResourcesStatus: list[Json]


class PodStatus(TypedDict, total=False):
    phase: str
    reason: str
    message: str
    hostIP: str
    podIP: str
    startTime: str
    conditions: list[Condition]
    containerStatuses: list[ContainerStatus]
    initContainerStatuses: list[ContainerStatus]
    resourceClaimStatuses: list[PodResourceClaim]
    extendedResourceClaimStatus: Json


class Pod(KubeObject, total=False):
    spec: PodSpec
    status: PodStatus


class PodTemplate(TypedDict, total=False):
    metadata: ObjectMeta
    spec: PodSpec


class WorkloadSpec(TypedDict, total=False):
    """The fields of a DaemonSet's, a Deployment's or a Job's spec."""

    replicas: int
    selector: Json
    template: PodTemplate
    updateStrategy: Json


class DaemonSetStatus(TypedDict, total=False):
    observedGeneration: int
    currentNumberScheduled: int
    desiredNumberScheduled: int
    updatedNumberScheduled: int
    numberAvailable: int
    numberMisscheduled: int
    numberReady: int
    numberUnavailable: int


class DaemonSet(KubeObject, total=False):
    spec: WorkloadSpec
    status: DaemonSetStatus


class Deployment(KubeObject, total=False):
    spec: WorkloadSpec
    status: Json


class JobStatus(TypedDict, total=False):
    active: int
    failed: int
    succeeded: int
    startTime: str
    completionTime: str
    conditions: list[Condition]


class Job(KubeObject, total=False):
    spec: WorkloadSpec
    status: JobStatus


class ConfigMap(KubeObject, total=False):
    data: dict[str, str]
    binaryData: dict[str, str]


class Secret(KubeObject, total=False):
    type: str
    data: dict[str, str]


class Event(KubeObject, total=False):
    involvedObject: dict[str, str]
    source: dict[str, str]
    type: str
    reason: str
    message: str
    count: int
    eventTime: str | None
    firstTimestamp: str | None
    lastTimestamp: str | None
    series: Json


class RuntimeClass(KubeObject, total=False):
    handler: str
    scheduling: Json


class DeviceRequestAllocationResult(TypedDict, total=False):
    request: str
    driver: str
    pool: str
    device: str
    adminAccess: bool
    shareID: str
    consumedCapacity: dict[str, str]
    tolerations: list[Toleration]


class DeviceAllocationResult(TypedDict, total=False):
    results: list[DeviceRequestAllocationResult]
    config: list[Json]


class AllocationResult(TypedDict, total=False):
    devices: DeviceAllocationResult
    nodeSelector: Json


class ResourceClaimConsumerReference(TypedDict, total=False):
    apiGroup: str
    resource: str
    name: str
    uid: str


class DeviceClaim(TypedDict, total=False):
    requests: list[Json]
    constraints: list[Json]
    config: list[Json]


class ResourceClaimSpec(TypedDict, total=False):
    devices: DeviceClaim


class ResourceClaimStatus(TypedDict, total=False):
    allocation: AllocationResult
    reservedFor: list[ResourceClaimConsumerReference]


class ResourceClaim(KubeObject, total=False):
    spec: ResourceClaimSpec
    status: ResourceClaimStatus


class Device(TypedDict, total=False):
    name: str
    attributes: dict[str, Json]
    capacity: dict[str, Json]
    allowMultipleAllocations: bool
    consumesCounters: list[Json]
    taints: list[Taint]
    nodeName: str
    nodeSelector: Json
    allNodes: bool


class ResourcePool(TypedDict, total=False):
    name: str
    generation: int
    resourceSliceCount: int


class ResourceSliceSpec(TypedDict, total=False):
    driver: str
    pool: ResourcePool
    nodeName: str
    nodeSelector: Json
    allNodes: bool
    devices: list[Device]
    sharedCounters: list[Json]


class ResourceSlice(KubeObject, total=False):
    spec: ResourceSliceSpec


class DeviceClassSpec(TypedDict, total=False):
    selectors: list[Json]
    config: list[Json]
    extendedResourceName: str


class DeviceClass(KubeObject, total=False):
    spec: DeviceClassSpec

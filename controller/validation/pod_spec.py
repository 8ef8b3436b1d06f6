"""Builds a node's validation pod, which asks for its GPUs as any other pod would."""

from collections import Counter
from collections.abc import Sequence

from gpuyard.api.json_types import Json
from gpuyard.api.modes import MigStrategy, Mode, labelled_mode
from gpuyard.api.names import STANDARD_DOMAIN
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.maintenance.gpu_readiness import is_expected_to_work
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.partitions.planner import LayoutPhase
from gpuyard.domain.pci import pci_address
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import affinity_for_node
from gpuyard.vendors.registry import vendor_profiles, vendor_settings

_MAX_REQUESTS = 32
"""A ResourceClaim can have no more."""
_CLAIM = "gpus"
_EXPECT_FLAG = "--expect="


def idle_gpus(snapshot: FleetSnapshot, node: str, vendors: Sequence[str]) -> list[Gpu]:
    """Return the idle GPUs. A test must neither disturb a GPU's work nor fail because of it."""
    gpus = []
    for vendor in vendors:
        for view in snapshot.vendor_gpus(node, vendor):
            is_idle = not snapshot.is_in_use(view) and is_expected_to_work(view) and _has_settled_layout(view)
            if is_idle and view.gpu and _can_be_requested(snapshot, node, view.gpu):
                gpus.append(view.gpu)
    return gpus[:_MAX_REQUESTS]


def claim_spec(snapshot: FleetSnapshot, node: str, gpus: Sequence[Gpu]) -> Json | None:
    """Return the spec of the pod's ResourceClaim, or None if the node uses the device plugin."""
    if not _uses_dra(snapshot, node):
        return None
    requests = [{"name": f"gpu-{number}", "exactly": _device_request(gpu)} for number, gpu in enumerate(gpus)]
    return {"devices": {"requests": requests}}


def pod_spec(snapshot: FleetSnapshot, node: str, claim_name: str, gpus: Sequence[Gpu]) -> Json:
    settings = snapshot.spec.validation
    container = snapshot.job_pods.gpuyard_container("validate", _arguments(gpus))
    container["image"] = settings.image or container["image"]
    limits: Counter[str] = Counter()
    claims = []
    if _uses_dra(snapshot, node):
        claims.append({"name": _CLAIM, "resourceClaimName": claim_name})
    else:
        limits.update(filter(None, (_extended_resource(snapshot, gpu) for gpu in gpus)))
    if settings.rdma_resource and settings.rdma_resource in snapshot.nodes[node].resources:
        limits[settings.rdma_resource] = 1
        # Memory that a NIC maps counts as locked.
        container["securityContext"] = {
            "runAsUser": 0,
            "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]},
        }
    container["resources"] = {"limits": dict(limits), "claims": [{"name": claim["name"]} for claim in claims]}
    fields = {
        "containers": [container],
        "resourceClaims": claims,
        "affinity": affinity_for_node(node),
        "priorityClassName": "",  # A validation must preempt no pod.
        "terminationGracePeriodSeconds": 1,
    }
    return snapshot.job_pods.pod_spec(fields)


def tested_vendors(pod: Pod) -> list[str]:
    """Return the vendors whose GPUs a validation pod was told to expect."""
    arguments = [
        argument for container in pod["spec"]["containers"] for argument in container.get("args", ())
    ]
    return [
        argument.removeprefix(_EXPECT_FLAG).partition("=")[0]
        for argument in arguments
        if argument.startswith(_EXPECT_FLAG)
    ]


def _arguments(gpus: Sequence[Gpu]) -> list[str]:
    link_groups: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.link_group and not gpu.partitions and not gpu.sharing:
            link_groups.setdefault(gpu.link_group, []).append(gpu.address)
    return [
        "validate",
        "--report=/dev/termination-log",
        *(f"{_EXPECT_FLAG}{vendor}={count}" for vendor, count in Counter(gpu.vendor for gpu in gpus).items()),
        *(f"--linked={','.join(addresses)}" for addresses in link_groups.values()),
    ]


def _uses_dra(snapshot: FleetSnapshot, node: str) -> bool:
    return (labelled_mode(snapshot.nodes[node].labels) or snapshot.spec.resource_registration) is Mode.DRA


def _has_settled_layout(view: PhysicalGpuView) -> bool:
    """A GPU whose layout is impossible stays as it is, so it can be tested too."""
    is_refused = view.reason(ConditionType.CONFIGURED) == LayoutPhase.IMPOSSIBLE
    return is_refused or is_condition_true(view.item, ConditionType.CONFIGURED)


def _can_be_requested(snapshot: FleetSnapshot, node: str, gpu: Gpu) -> bool:
    if gpu.passthrough:
        return False
    if _is_partitioned(gpu) and not any(partition.uuid for partition in gpu.partitions):
        return False
    # The address comes from the node and goes into a CEL expression, so it must be nothing but an address.
    address = _tested_address(gpu)
    if pci_address(address) != address:
        return False
    return _uses_dra(snapshot, node) or _extended_resource(snapshot, gpu) is not None


def _is_partitioned(gpu: Gpu) -> bool:
    """Return whether the GPU is advertised only as partitions, which have a DeviceClass of their own."""
    has_class = vendor_profiles()[gpu.vendor].upstream.partition_class is not None
    return has_class and gpu.partitioning is not None and bool(gpu.partitioning.enabled)


def _tested_address(gpu: Gpu) -> str:
    """A GPU with virtual functions is tested through the first of them."""
    return gpu.partitioning.functions[0] if gpu.partitioning and gpu.partitioning.functions else gpu.address


def _device_request(gpu: Gpu) -> Json:
    profile = vendor_profiles()[gpu.vendor]
    device_class = profile.driver
    if _is_partitioned(gpu) and profile.upstream.partition_class:
        device_class, _ = profile.upstream.partition_class
    expression = f"device.attributes['{STANDARD_DOMAIN}'].pciBusID == '{_tested_address(gpu)}'"
    return {"deviceClassName": device_class, "selectors": [{"cel": {"expression": expression}}]}


def _extended_resource(snapshot: FleetSnapshot, gpu: Gpu) -> str | None:
    """Return the device plugin's resource for one device of the GPU."""
    upstream = vendor_profiles()[gpu.vendor].upstream
    if (
        _is_partitioned(gpu)
        and vendor_settings(snapshot.spec)[gpu.vendor].mig_strategy is not MigStrategy.SINGLE
    ):
        return f"{upstream.partition_resource_prefix}{gpu.partitions[0].name.replace('+', '.')}"
    if len(upstream.gpu_resources) == 1:
        return upstream.gpu_resources[0]
    # A vendor with several resources names each after a kernel driver.
    return next((name for name in upstream.gpu_resources if name.endswith(f"/{gpu.pci.driver}")), None)

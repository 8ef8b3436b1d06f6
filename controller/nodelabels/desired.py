"""The change that a node's labels need, as data."""

from collections.abc import Iterator, Mapping, Sequence

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, complete_gpu_list
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance import mig_reset
from gpuyard.domain import serials
from gpuyard.domain.gpu import UnavailableReason
from gpuyard.domain.partitions.planner import FAILING, MODE_CHANGE_PENDING, LayoutPhase
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.vendors.node_labels import node_labels
from gpuyard.vendors.registry import VENDORS, vendor_profiles

LabelChanges = dict[str, str | None]
"""None removes."""

_NEUTRAL = tuple(f"{DOMAIN}/{subject}." for subject in ("gpu", *VENDORS))


def label_changes(
    node: NodeView, slots: Sequence[PhysicalGpuView], spec: PolicySpec, *, leaving: bool = False
) -> LabelChanges:
    ours = {key for key in node.labels if key in node.managed_labels or key.startswith(_NEUTRAL)}
    others_serials = {key for key in node.labels if key.startswith(serials.GPUID_LABEL_PREFIX)} - ours
    wanted = _wanted(node, slots, spec) if spec.inventory.node_labels and not leaving else {}
    if wanted is None:
        return {}
    if (labelled_mode(node.labels) or spec.resource_registration) is Mode.NONE:
        # Even one that we wrote earlier: another stack that writes the same value leaves no trace.
        free = _NEUTRAL if others_serials else (*_NEUTRAL, serials.GPUID_LABEL_PREFIX)
        return {key: value for key, value in _difference(node, wanted, ours).items() if key.startswith(free)}
    # gpuid leaves its labels when it is uninstalled, and one that is stale names a card that is not there.
    taken_over = any(key.startswith(serials.GPUID_LABEL_PREFIX) for key in wanted)
    return _difference(node, wanted, ours | others_serials if taken_over else ours)


def _wanted(node: NodeView, slots: Sequence[PhysicalGpuView], spec: PolicySpec) -> dict[str, str] | None:
    """None while that cannot be told."""
    if (gpus := complete_gpu_list(slots)) is not None:
        machine = next(slot.node_info.get("machine") for slot in slots if slot.gpu)
        mode = labelled_mode(node.labels) or spec.resource_registration
        strategy = spec.nvidia.mig_strategy if mode is Mode.DP else None
        own = node_labels((gpu for gpu in gpus if gpu.vendor in spec.vendors), machine, strategy)
        return own | dict(_layout_states(node, slots, spec))
    # Objects that are missing prove nothing about the hardware, unless its vendor is no longer ours.
    return None if slots or any(f"{DOMAIN}/{vendor}.count" in node.labels for vendor in spec.vendors) else {}


def _layout_states(
    node: NodeView, slots: Sequence[PhysicalGpuView], spec: PolicySpec
) -> Iterator[tuple[str, str]]:
    """The answer to a label that asks for a layout. Nothing is rebooted, so it is never `rebooting`."""
    for vendor, dialect in vendor_profiles().items():
        if vendor not in spec.vendors or not (
            value := node.labels.get(key := dialect.upstream.layout_label or "")
        ):
            continue
        own = [
            s
            for s in slots
            if s.gpu and s.gpu.vendor == vendor and is_condition_true(s.item, ConditionType.SELECTED)
        ]
        # A card that is lost or passed through follows no layout, and must not hold up the answer.
        own = [s for s in own if s.gpu and s.gpu.on_bus and not s.gpu.pci.on_vfio and not _is_lost(s)]
        steps = {
            conditions_by_type(slot.item).get(ConditionType.CONFIGURED, {}).get("reason")
            if slot.layout[0] == f"{key}={value}"
            or slot.layout[1]  # A GPUPartitionLayout may outrank the label.
            else None
            for slot in own
            if (slot.gpu and slot.gpu.partitioning)
            or not is_condition_true(slot.item, ConditionType.DRIVER_READY)
        }
        stuck = MODE_CHANGE_PENDING in steps and not mig_reset.will_reset(node, slots, spec)
        failed = stuck or steps & {LayoutPhase.IMPOSSIBLE, FAILING} or not (steps or value == "all-disabled")
        yield (
            f"{key}.state",
            "failed" if failed else "success" if steps <= {LayoutPhase.SETTLED} else "pending",
        )


def _is_lost(slot: PhysicalGpuView) -> bool:
    return conditions_by_type(slot.item).get(ConditionType.HEALTHY, {}).get("reason") in (
        UnavailableReason.LOST,
        UnavailableReason.HUNG,
    )


def _difference(node: NodeView, wanted: Mapping[str, str], ours: set[str]) -> LabelChanges:
    differing = {key: value for key, value in wanted.items() if node.labels.get(key) != value}
    return {**dict.fromkeys(ours - wanted.keys()), **differing}

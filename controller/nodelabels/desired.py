"""Works out which of a Node's labels have to be set or removed."""

from collections.abc import Mapping, Sequence

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import MigStrategy, Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, complete_gpu_list
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.maintenance import mig_reset
from gpuyard.domain.partitions.planner import FAILING, MODE_CHANGE_PENDING, LayoutPhase
from gpuyard.domain.serials import GPUID_LABEL_PREFIX
from gpuyard.kube.conditions import is_condition_true
from gpuyard.vendors.node_labels import node_labels
from gpuyard.vendors.registry import VENDORS, vendor_profile, vendor_settings

LabelChanges = dict[str, str | None]
"""The new value of each label, by key. None removes the label."""

_OUR_PREFIXES = tuple(f"{DOMAIN}/{subject}." for subject in ("gpu", *VENDORS))


def label_changes(
    node: NodeView,
    views: Sequence[PhysicalGpuView],
    spec: PolicySpec,
    *,
    dra_extended_resources: bool = False,
    leaving: bool = False,
) -> LabelChanges:
    """With `leaving`, return the changes that remove our labels.

    `dra_extended_resources` says whether the cluster lets DRA serve extended resources. A node in `dra` mode
    then has the labels that it would have in `dp` mode, since the same pods can run on it.
    """
    wanted: dict[str, str] | None = {}
    if spec.inventory.node_labels and not leaving:
        mode = node_mode(node, spec)
        serves_resources = mode is Mode.DP or (mode is Mode.DRA and dra_extended_resources)
        wanted = _wanted_labels(node, views, spec, _mig_strategy(spec) if serves_resources else None)
    if wanted is None:
        return {}
    ours = {key for key in node.labels if key in node.managed_labels or key.startswith(_OUR_PREFIXES)}
    others_serials = {key for key in node.labels if key.startswith(GPUID_LABEL_PREFIX)} - ours
    if node_mode(node, spec) is Mode.NONE or _awaits_plugin_config(views, spec):
        # Vendors' labels are left alone even if we wrote them earlier, since another program that writes
        # the same value leaves no trace in managedFields.
        writable = _OUR_PREFIXES if others_serials else (*_OUR_PREFIXES, GPUID_LABEL_PREFIX)
        return {
            key: value for key, value in _difference(node, wanted, ours).items() if key.startswith(writable)
        }
    # gpuid leaves its labels behind when it is uninstalled, and a stale one names a GPU that is not there.
    if any(key.startswith(GPUID_LABEL_PREFIX) for key in wanted):
        ours |= others_serials
    return _difference(node, wanted, ours)


def _awaits_plugin_config(views: Sequence[PhysicalGpuView], spec: PolicySpec) -> bool:
    """Return whether the agent has yet to leave the mode `none`, and so to say how it shares the GPUs.

    Labels that were written meanwhile would take `-SHARED` off a time-sliced node for a moment.
    """
    is_observing = any(view.reason(ConditionType.SELECTED) == "ObservedOnly" for view in views)
    return is_observing and any(settings.plugin_config_map for settings in vendor_settings(spec).values())


def _wanted_labels(
    node: NodeView, views: Sequence[PhysicalGpuView], spec: PolicySpec, strategy: MigStrategy | None
) -> dict[str, str] | None:
    """Return None while the node's GPUs are not fully known."""
    gpus = complete_gpu_list(views)
    if gpus is None:
        # Missing objects prove nothing about the hardware, unless the policy no longer covers its vendor.
        had_gpus = any(f"{DOMAIN}/{vendor}.count" in node.labels for vendor in spec.vendors)
        return None if views or had_gpus else {}
    machine = next(view.node_info.get("machine") for view in views if view.gpu)
    labels = node_labels((gpu for gpu in gpus if gpu.vendor in spec.vendors), machine, strategy)
    for vendor in spec.vendors:
        layout_label = vendor_profile(vendor).upstream.layout_label
        if layout_label and node.labels.get(layout_label):
            labels[f"{layout_label}.state"] = _layout_state(node, views, spec, vendor, layout_label)
    return labels


def _layout_state(
    node: NodeView, views: Sequence[PhysicalGpuView], spec: PolicySpec, vendor: str, layout_label: str
) -> str:
    """Return the answer to a label that asks for a layout. We reboot nothing, so it is never `rebooting`."""
    requested = node.labels[layout_label]
    phases = {
        _layout_phase(view, f"{layout_label}={requested}") for view in views if _follows_layout(view, vendor)
    }
    if not phases:
        return "success" if requested == vendor_profile(vendor).upstream.unpartitioned_layout else "failed"
    is_stuck = MODE_CHANGE_PENDING in phases and not mig_reset.will_reset(node, views, spec)
    if is_stuck or LayoutPhase.IMPOSSIBLE in phases or FAILING in phases:
        return "failed"
    return "success" if phases == {LayoutPhase.SETTLED} else "pending"


def _follows_layout(view: PhysicalGpuView, vendor: str) -> bool:
    """A GPU that is lost or passed through follows no layout, and must not hold up the answer."""
    gpu = view.gpu
    if not (gpu and gpu.vendor == vendor and is_condition_true(view.item, ConditionType.SELECTED)):
        return False
    if not gpu.on_bus or gpu.pci.on_vfio or view.is_lost_or_hung:
        return False
    # Until its driver is ready, a GPU may still turn out to support partitions.
    return bool(gpu.partitioning) or not is_condition_true(view.item, ConditionType.DRIVER_READY)


def _layout_phase(view: PhysicalGpuView, requested: str) -> str | None:
    """Return None while the agent has not yet seen the label."""
    name, generation = view.layout
    # Only a GPUPartitionLayout has a generation, and it outranks the label.
    return view.reason(ConditionType.CONFIGURED) if name == requested or generation else None


def _mig_strategy(spec: PolicySpec) -> MigStrategy | None:
    return next(filter(None, (settings.mig_strategy for settings in vendor_settings(spec).values())), None)


def node_mode(node: NodeView, spec: PolicySpec) -> Mode:
    return labelled_mode(node.labels) or spec.resource_registration


def _difference(node: NodeView, wanted: Mapping[str, str], removable: set[str]) -> LabelChanges:
    changes: LabelChanges = dict.fromkeys(removable - wanted.keys())
    changes.update({key: value for key, value in wanted.items() if node.labels.get(key) != value})
    return changes

"""Says which GPUs a GPURecoveryPlan offers to recover. Remediation leaves those GPUs to the plan."""

from collections.abc import Sequence

from pydantic import ValidationError

from gpuyard.api.gpurecoveryplan.crd import REFLASH, RecoverySpec
from gpuyard.api.health import Action
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import pci_id
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.objects import GenericObject
from gpuyard.vendors.maintenance import NeededRecovery
from gpuyard.vendors.maintenance_lookup import recovery_providers


def needed_recovery(spec: RecoverySpec, view: PhysicalGpuView) -> NeededRecovery | None:
    """Return what the plan offers for a GPU that it matches. It offers no reset where a reboot is advised."""
    if not (view.gpu and view.gpu.on_bus and is_condition_true(view.item, ConditionType.SELECTED)):
        return None
    needed = recovery_providers()[spec.default_reset_type].needed_recovery(_fault_kinds(view), spec)
    needs_reboot = any(fault.action is Action.REBOOT for fault in view.reported_faults)
    return None if needed and needed.type != REFLASH and needs_reboot else needed


def recovering_plan(plans: Sequence[GenericObject], view: PhysicalGpuView) -> str | None:
    """Return the name of the plan that offers to recover the GPU. Only the oldest that matches counts."""
    matching = [plan for plan in plans if view.gpu and plan_matches(plan["spec"], view.gpu)]
    if not matching:
        return None
    plan = min(matching, key=lambda plan: (plan["metadata"]["creationTimestamp"], plan["metadata"]["name"]))
    try:
        is_offered = bool(needed_recovery(RecoverySpec.model_validate(plan["spec"]), view))
    except ValidationError:  # The release that wrote the plan may come back, and go on with it.
        is_offered = True
    return plan["metadata"]["name"] if is_offered else None


def _fault_kinds(view: PhysicalGpuView) -> frozenset[str]:
    """A GPU that is lost or hung has no entry in its faults, and says so only in its condition."""
    reason = view.reason(ConditionType.HEALTHY)
    return view.faults | {reason} if reason else view.faults


def plan_matches(spec: Json, gpu: Gpu) -> bool:
    # A later release's reset type has no provider here. Its plan keeps the GPUs whose IDs match.
    provider = recovery_providers().get(spec.get("defaultResetType", ""))
    if provider and provider.vendor != gpu.vendor:
        return False
    ids = {
        "deviceId": gpu.pci.device_id,
        "subDeviceId": gpu.pci.subsystem_device_id,
        "subVendorId": gpu.pci.subsystem_vendor_id,
    }
    return all(spec[key] == pci_id(number) for key, number in ids.items() if spec.get(key))

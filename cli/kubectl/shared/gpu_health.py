"""A PhysicalGPU's faults and warnings as the commands show them, and what to do about them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.health import Action
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.domain.health import affects_device
from gpuyard.domain.repair_advice import advised_action
from gpuyard.domain.reported_faults import ReportedFault, reported_faults, reported_warnings
from gpuyard.kube.conditions import conditions_by_type, is_condition_true

# The condition Cordoned lists each cordon as `name: reason`, and a tenant may not read the GPUCordons.
_REMEDIATION_CORDON = re.compile(r"(^|; )remediation-[0-9a-f]{10}: ")


def fault_entries(physical: PhysicalGpu) -> list[Json]:
    """Return the GPU's faults. If it is not in service, its first failed condition counts as one too."""
    faults = _entries(physical.status.get("faults", ()), reported_faults(physical.status))
    if physical.status.get("phase") not in (Phase.FAILED, Phase.LOST, Phase.PENDING, Phase.INITIALIZING):
        return faults
    conditions = conditions_by_type(physical.body)
    for condition_type in (ConditionType.PRESENT, ConditionType.HEALTHY, ConditionType.DRIVER_READY):
        condition = conditions.get(condition_type, {})
        if condition.get("status") != "False":
            continue
        if all(fault["kind"] != condition["reason"] for fault in faults):
            since = condition["lastTransitionTime"]
            faults.append({"kind": condition["reason"], "message": condition["message"], "since": since})
        break
    return faults


def warning_entries(physical: PhysicalGpu) -> list[Json]:
    return _entries(physical.status.get("warnings", ()), reported_warnings(physical.status))


def next_step(physical: PhysicalGpu) -> str | None:
    """Return what an engineer should do next. A warning alone is no reason to drain the GPU."""
    cordons = conditions_by_type(physical.body).get(ConditionType.CORDONED, {}).get("message", "")
    if _REMEDIATION_CORDON.search(cordons):
        return "see `kubectl gpu remediation list`"
    faults = fault_entries(physical)
    findings = faults or [entry for entry in warning_entries(physical) if entry["action"] != Action.NONE]
    return advised_action(
        {finding["kind"] for finding in findings},
        {finding["action"] for finding in findings if "action" in finding},
        in_use=bool(faults) and is_condition_true(physical.body, ConditionType.IN_USE),
        cordoned=is_condition_true(physical.body, ConditionType.CORDONED),
    )


def affecting(physical: PhysicalGpu, findings: Sequence[Json], device: str) -> list[Json]:
    """Return the faults or warnings that concern `device`, which is a DRA name or a device plugin's ID."""
    gpu = physical.gpu
    if gpu.partitioning:
        # The status has no IDs of compute instances, so a UUID stands for all of its GPU instance.
        unsplit = [replace(partition, slices_used=None) for partition in gpu.partitions]
        gpu = replace(gpu, partitioning=replace(gpu.partitioning, partitions=unsplit))
    return [finding for finding in findings if affects_device(finding.get("device"), gpu, device)]


def _entries(stored: Sequence[Json], parsed: Sequence[ReportedFault]) -> list[Json]:
    """`parsed` may end with a fault that follows from a condition, which is left out."""
    entries = []
    for entry, fault in zip(stored, parsed, strict=False):
        details = {"device": fault.device, "evidence": fault.evidence, "origin": fault.origin}
        entries.append(
            {"kind": fault.kind, "message": fault.message, "since": entry["since"], "action": fault.action}
            | {key: value for key, value in details.items() if value}
        )
    return entries

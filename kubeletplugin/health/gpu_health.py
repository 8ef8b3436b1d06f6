"""What the agent remembers of the GPU in one PCI slot, and how faults and warnings are added to that."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from gpuyard.api.health import MAX_EVIDENCE, MAX_FAULTS, Action, FaultKind, Severity
from gpuyard.domain.health import Finding, HealthFault

# A driver reports these once, and no later check can find them again.
EVENT_ONLY_KINDS = (
    FaultKind.XID,
    FaultKind.WEDGED,
    FaultKind.SXID,
    FaultKind.INIT_FAILED,
    FaultKind.ENGINE_HANG,
    FaultKind.DRIVER_RESET,
    FaultKind.PCIE_LINK_DOWN,
    FaultKind.PCIE_FATAL_ERROR,
)
_ACTIONS = list(Action)


@dataclass(frozen=True)
class GpuHealth:
    gpu_id: str | None = None
    """The GPU's UUID, or else its serial."""
    faults: tuple[HealthFault, ...] = ()
    accepted: Mapping[str, float] = field(default_factory=dict)
    """By kind of fault, the level of its measurement that a user has accepted by clearing the fault."""
    awaits_recovery: bool = False
    """Whether the driver asked for a recovery action when it was last queried."""
    was_lost: bool = False
    """Whether the GPU has fallen off the bus and has not responded since."""
    link_errors_at: float = 0
    """When the NVLinks last had errors."""
    xids: Mapping[int, int] = field(default_factory=dict)
    """How often each Xid has occurred."""
    cleared_at: float = 0
    """When a user last cleared a fault."""
    vendor: str | None = None
    warnings: tuple[HealthFault, ...] = ()
    """These include the warnings that the policy promotes, so that a change of policy loses nothing."""
    baselines: Mapping[str, float] = field(default_factory=dict)
    """What is normal for this GPU in this slot, such as the width of its PCIe link."""
    ignored_xid_at: float = field(default=0, compare=False)
    """When the GPU last had a hardware Xid that the policy overrides. This is not stored."""

    def effective_faults(self, promoted: Collection[str]) -> tuple[HealthFault, ...]:
        promoted_warnings = [warning for warning in self.warnings if warning.kind in promoted]
        return (*self.faults, *promoted_warnings)[:MAX_FAULTS]

    def effective_warnings(self, promoted: Collection[str]) -> tuple[HealthFault, ...]:
        return tuple(warning for warning in self.warnings if warning.kind not in promoted)


@dataclass(frozen=True)
class CheckTime:
    now: float
    epoch: str
    """Identifies the boot and the binding of the GPU's driver. Either one changing resets the GPU."""


def new_entry(kind: FaultKind, finding: Finding, at: CheckTime) -> HealthFault:
    return HealthFault(
        secrets.token_hex(4),
        kind,
        finding.message,
        at.now,
        at.epoch,
        action=finding.action,
        evidence=finding.evidence[:MAX_EVIDENCE],
    )


def with_entry(health: GpuHealth, entry: HealthFault, severity: Severity) -> GpuHealth:
    """Add a fault or a warning. A fault replaces the same warning, and a warning never replaces a fault."""
    if severity is Severity.FAULT:
        warnings = tuple(warning for warning in health.warnings if warning.key != entry.key)
        return replace(health, faults=_added(health.faults, entry), warnings=warnings)
    if any(fault.key == entry.key for fault in health.faults):
        return health
    return replace(health, warnings=_added(health.warnings, entry))


def for_gpu(health: GpuHealth, gpu_id: str, epoch: str) -> GpuHealth:
    """Return the slot's health now that this GPU is in it.

    A different GPU starts afresh, except for the events that it reported before it was identified.
    """
    if health.gpu_id in (None, gpu_id):
        return replace(health, gpu_id=gpu_id)
    return GpuHealth(gpu_id, _event_faults_in(health, epoch), vendor=health.vendor)


def for_vendor(health: GpuHealth, vendor: str, epoch: str) -> GpuHealth:
    """Like `for_gpu`: another vendor's GPU is a different GPU, even if it has no UUID or serial."""
    if health.vendor in (None, vendor):
        return replace(health, vendor=vendor)
    return GpuHealth(None, _event_faults_in(health, epoch), vendor=vendor)


def merged(stored: GpuHealth, observed: GpuHealth) -> GpuHealth:
    """Add what this agent has observed to what another has stored.

    Two agents overlap during an update, and each may have received an event that the other missed.
    """
    if stored.gpu_id and observed.gpu_id and stored.gpu_id != observed.gpu_id:
        return observed
    stored_keys = {fault.key for fault in stored.faults}
    missed = [
        fault
        for fault in observed.faults
        if fault.kind in EVENT_ONLY_KINDS and fault.since > stored.cleared_at and fault.key not in stored_keys
    ]
    faults = (*stored.faults, *missed)[:MAX_FAULTS]
    fault_keys = {fault.key for fault in faults}
    reported_once = [
        warning for warning in observed.warnings if warning.expires and warning.since > stored.cleared_at
    ]
    warnings: dict[object, HealthFault] = {}
    for warning in (*stored.warnings, *reported_once):
        if warning.key not in fault_keys:
            warnings.setdefault(warning.key, warning)
    xids = {
        xid: max(stored.xids.get(xid, 0), observed.xids.get(xid, 0)) for xid in {*stored.xids, *observed.xids}
    }
    return replace(stored, faults=faults, warnings=tuple(warnings.values())[:MAX_FAULTS], xids=xids)


def more_drastic(one: Action, other: Action) -> Action:
    return max(one, other, key=_ACTIONS.index)


def _added(entries: tuple[HealthFault, ...], entry: HealthFault) -> tuple[HealthFault, ...]:
    """An entry that the GPU already has keeps its ID, its start time, its message and its evidence."""
    by_key = {existing.key: existing for existing in entries}
    # Half of the list is reserved for faults of the whole GPU, which those of partitions must not crowd out.
    if len(by_key) >= MAX_FAULTS // 2 and entry.key not in by_key:
        entry = replace(entry, device=None)
    first = by_key.get(entry.key, entry)
    by_key[entry.key] = replace(
        first,
        epoch=entry.epoch,
        action=more_drastic(first.action, entry.action),
        evidence=first.evidence or entry.evidence,
        expires=max(first.expires, entry.expires),
    )
    return tuple(by_key.values())[:MAX_FAULTS]


def _event_faults_in(health: GpuHealth, epoch: str) -> tuple[HealthFault, ...]:
    return tuple(fault for fault in health.faults if fault.epoch == epoch and fault.kind in EVENT_ONLY_KINDS)

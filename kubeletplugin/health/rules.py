"""The rules for when a GPU's fault begins and ends, as pure functions of its `GpuHealth`.

Faults come from two sources: events that the driver reports once, such as an Xid error, and the periodic
health check, which reads counters and temperatures.
"""

import math
import operator
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuyard.api.health import MAX_FAULTS, FaultKind, XidClass
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import DriverEvent, HealthFault
from gpuyard.domain.telemetry import Measure

HYSTERESIS_CELSIUS = 5
MAX_LINK_ERRORS_PER_SECOND = 100
LINK_QUIET_SECONDS = 600

Measurements = Mapping[str, float]
"""A GPU's readings, by `Measure`."""
_Finding = tuple[FaultKind, str | None]
"""A kind of fault with its message, or with None if a check has shown that the GPU does not have it.

A kind that the check could not decide has no finding.
"""

# Each of these is a fault while its measurement is above 0, or above the level at which a user cleared it.
_LEVEL_FAULTS = {
    FaultKind.DOUBLE_BIT_ECC: (
        Measure.ECC_UNCORRECTED,
        "it has had uncorrectable ECC errors since its last reset",
    ),
    FaultKind.ROW_REMAP_FAILURE: (Measure.REMAP_FAILED, "a row of memory could not be remapped"),
    FaultKind.RESET_REQUIRED: (Measure.RESET_WANTED, "its driver asks for a reset or a reboot"),
    FaultKind.SURVIVABILITY: (Measure.SURVIVABILITY, "it is in survivability mode; flash its firmware"),
}


class _Sensor(NamedTuple):
    name: str
    temperature: Measure
    hardware_limit: Measure
    breaks_limit: Callable[[float, float], bool]


# A GPU that throttles holds its core exactly at the limit, so reaching it is a fault. Memory may run at its
# limit, and only exceeding it is a fault.
_SENSORS = {
    FaultKind.CORE_TEMPERATURE: _Sensor(
        "core", Measure.CORE_TEMPERATURE, Measure.CORE_TEMPERATURE_LIMIT, operator.ge
    ),
    FaultKind.MEMORY_TEMPERATURE: _Sensor(
        "memory", Measure.MEMORY_TEMPERATURE, Measure.MEMORY_TEMPERATURE_LIMIT, operator.gt
    ),
}
# The driver reports these once, and no later check can find them again.
_EVENT_ONLY_KINDS = (FaultKind.XID, FaultKind.WEDGED)
_LINK_ERROR_COUNTERS = (Measure.LINK_FLIT_ERRORS, Measure.LINK_DATA_ERRORS, Measure.LINK_REPLAYS)


@dataclass(frozen=True)
class GpuHealth:
    """What the agent remembers of the GPU in one PCI slot."""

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


@dataclass(frozen=True)
class CheckTime:
    now: float
    epoch: str
    """Identifies the boot and the binding of the GPU's driver. Either one changing resets the GPU."""


def classify(event: DriverEvent, config: AgentConfig) -> XidClass:
    """The policy's lists come first, then the vendor's table, then the policy's class for unknown Xids."""
    return config.xids.get(event.xid or 0) or event.xid_class or config.unknown_xids or XidClass.IGNORED


def is_unclassified(event: DriverEvent, config: AgentConfig) -> bool:
    """Return whether neither the vendor's table nor the policy gives the event a class."""
    return not (event.xid in config.xids or event.xid_class or config.unknown_xids)


def after_driver_event(
    health: GpuHealth, event: DriverEvent, config: AgentConfig, at: CheckTime
) -> GpuHealth:
    xid = event.xid
    if xid is not None:
        health = replace(health, xids={**health.xids, xid: health.xids.get(xid, 0) + 1})
    if classify(event, config) is XidClass.HARDWARE:
        # What was seen before this event must not count later as evidence that its fault has ended.
        health = replace(health, was_lost=False, awaits_recovery=False)
        return _with_fault(health, event.kind, event.message, at, xid, event.device)
    # A user who tells us to ignore a hardware Xid also means the reset that the driver then asks for.
    is_overridden = xid in config.xids and event.xid_class in (XidClass.HARDWARE, None)
    needed_reset_before = any(fault.kind is FaultKind.RESET_REQUIRED for fault in health.faults)
    if is_overridden and not needed_reset_before:
        return replace(health, accepted={**health.accepted, FaultKind.RESET_REQUIRED: 1})
    return health


def after_check(
    health: GpuHealth,
    gpu: Gpu,
    values: Measurements,
    rates: Measurements,
    config: AgentConfig,
    at: CheckTime,
) -> GpuHealth:
    """Apply one health check. `rates` has each counter's rise per second since the previous check."""
    link_error_rate = sum(rates.get(counter, 0) for counter in _LINK_ERROR_COUNTERS)
    if rates.get(Measure.LINK_RECOVERIES) or link_error_rate > MAX_LINK_ERRORS_PER_SECOND:
        health = replace(health, link_errors_at=at.now)
    health = replace(health, accepted=_lowered_accepted_levels(health.accepted, values))

    findings = dict(_findings(health, values, config, at.now))
    recovery_wanted = values.get(Measure.RECOVERY_WANTED)  # None if the driver could not be asked.
    stopped_asking = health.awaits_recovery and recovery_wanted is not None
    if gpu.responsive and not recovery_wanted and (health.was_lost or stopped_asking):
        findings[FaultKind.XID] = None

    def continues(fault: HealthFault) -> bool:
        if fault.kind in findings:
            return findings[fault.kind] is not None
        if fault.kind is FaultKind.XID and recovery_wanted:
            return True
        # Without a finding, a fault ends only when the GPU responds after a reboot or a new binding.
        return fault.epoch == at.epoch or not gpu.responsive

    health = replace(health, faults=tuple(filter(continues, health.faults)))
    # An Xid of the whole GPU explains a request for a reset. A partition's Xid does not, because it leaves
    # the rest of the GPU in service.
    reset_is_explained = any(fault.kind is FaultKind.XID and not fault.device for fault in health.faults)
    for kind, message in findings.items():
        if message and not (kind is FaultKind.RESET_REQUIRED and reset_is_explained):
            health = _with_fault(health, kind, message, at)

    is_lost = gpu.problem is not None and gpu.problem.kind is UnavailableReason.LOST
    return replace(
        health,
        was_lost=not gpu.responsive and (health.was_lost or is_lost),
        awaits_recovery=health.awaits_recovery if recovery_wanted is None else bool(recovery_wanted),
    )


def without_harmless_xids(
    health: GpuHealth, harmless: Collection[int], values: Measurements, config: AgentConfig
) -> GpuHealth:
    """End the faults for harmless Xids that an earlier release or policy took for hardware faults.

    They stay while the driver asks for a recovery, or cannot be asked.
    """
    if not values or values.get(Measure.RECOVERY_WANTED):
        return health
    kept = tuple(
        fault
        for fault in health.faults
        if fault.xid not in harmless or config.xids.get(fault.xid or 0) is XidClass.HARDWARE
    )
    return replace(health, faults=kept)


def after_clear_command(
    health: GpuHealth, fault_ids: Collection[str], values: Measurements, now: float
) -> GpuHealth:
    """Clear the faults, and accept the present level of their counters.

    The next check finds a temperature, a link or survivability mode again if it is still bad.
    """
    kinds = {fault.kind for fault in health.faults if fault.id in fault_ids} - {FaultKind.SURVIVABILITY}
    if FaultKind.XID in kinds:
        kinds.add(FaultKind.RESET_REQUIRED)
    accepted = {
        str(kind): values.get(measure, 0) for kind, (measure, _) in _LEVEL_FAULTS.items() if kind in kinds
    }
    faults = tuple(fault for fault in health.faults if fault.id not in fault_ids)
    return replace(health, faults=faults, accepted={**health.accepted, **accepted}, cleared_at=now)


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
    stored_keys = set(map(_fault_key, stored.faults))
    missed = [
        fault
        for fault in observed.faults
        if fault.kind in _EVENT_ONLY_KINDS
        and fault.since > stored.cleared_at
        and _fault_key(fault) not in stored_keys
    ]
    xids = {
        xid: max(stored.xids.get(xid, 0), observed.xids.get(xid, 0)) for xid in {*stored.xids, *observed.xids}
    }
    return replace(stored, faults=(*stored.faults, *missed)[:MAX_FAULTS], xids=xids)


def _lowered_accepted_levels(accepted: Mapping[str, float], values: Measurements) -> dict[str, float]:
    """An accepted level follows its measurement down, so that new errors after a reset count again."""
    current = {
        str(kind): values[measure] for kind, (measure, _) in _LEVEL_FAULTS.items() if measure in values
    }
    lowered = {kind: min(level, current.get(kind, level)) for kind, level in accepted.items()}
    return {kind: level for kind, level in lowered.items() if level}


def _findings(health: GpuHealth, values: Measurements, config: AgentConfig, now: float) -> Iterator[_Finding]:
    for kind, (measure, message) in _LEVEL_FAULTS.items():
        if measure in values:
            yield kind, message if values[measure] > health.accepted.get(kind, 0) else None
    yield from _temperature_findings(values, config)
    if health.link_errors_at == now:
        yield FaultKind.NVLINK_ERRORS, "its NVLinks have errors"
    elif Measure.LINK_RECOVERIES in values and abs(now - health.link_errors_at) > LINK_QUIET_SECONDS:
        yield FaultKind.NVLINK_ERRORS, None


def _temperature_findings(values: Measurements, config: AgentConfig) -> Iterator[_Finding]:
    for kind, threshold in (
        (FaultKind.CORE_TEMPERATURE, config.core_temperature_threshold),
        (FaultKind.MEMORY_TEMPERATURE, config.memory_temperature_threshold),
    ):
        sensor = _SENSORS[kind]
        celsius = values.get(sensor.temperature)
        limit = values.get(sensor.hardware_limit, math.inf)
        if celsius is None:
            if values.get(Measure.ASLEEP):  # A suspended GPU has no reading, but it is not hot.
                yield kind, None
        elif celsius > threshold and threshold < limit:
            yield kind, f"its {sensor.name} reached {celsius:g} °C, and the threshold is {threshold} °C"
        elif sensor.breaks_limit(celsius, limit):
            yield kind, f"its {sensor.name} reached {celsius:g} °C, and the card's own limit is {limit:g} °C"
        elif celsius <= min(threshold, limit) - HYSTERESIS_CELSIUS:
            yield kind, None


def _event_faults_in(health: GpuHealth, epoch: str) -> tuple[HealthFault, ...]:
    return tuple(fault for fault in health.faults if fault.epoch == epoch and fault.kind in _EVENT_ONLY_KINDS)


def _fault_key(fault: HealthFault) -> tuple[FaultKind, int | None, str | None]:
    """Two faults with the same key are one fault."""
    return fault.kind, fault.xid, fault.device


def _with_fault(
    health: GpuHealth,
    kind: FaultKind,
    message: str,
    at: CheckTime,
    xid: int | None = None,
    device: str | None = None,
) -> GpuHealth:
    """Add a fault. One that the GPU already has keeps its ID, its start time and its message."""
    faults = {_fault_key(fault): fault for fault in health.faults}
    # Half of the list is reserved for faults of the whole GPU, which those of partitions must not crowd out.
    if len(faults) >= MAX_FAULTS // 2 and (kind, xid, device) not in faults:
        device = None
    new = HealthFault(secrets.token_hex(4), kind, message, at.now, at.epoch, xid, device)
    key = _fault_key(new)
    faults[key] = replace(faults.get(key, new), epoch=at.epoch)
    return replace(health, faults=tuple(faults.values())[:MAX_FAULTS])

"""What a periodic check, or a user's command, does to a GPU's faults and warnings, as pure functions."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpuyard.api.health import Action, FaultKind, Severity, XidClass
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import Finding, HealthFault
from gpuyard.domain.repair_advice import usual_action
from gpuyard.domain.telemetry import Measure
from gpuyard.kubeletplugin.health.gpu_health import (
    EVENT_ONLY_KINDS,
    CheckTime,
    GpuHealth,
    more_drastic,
    new_entry,
    with_entry,
)

HYSTERESIS_CELSIUS = 5
MAX_LINK_ERRORS_PER_SECOND = 100
LINK_QUIET_SECONDS = 600
_RESET_REQUEST_SECONDS = 60

Measurements = Mapping[str, float]
"""A GPU's readings, by `Measure`."""
Findings = Mapping[FaultKind, Finding | None]
"""None means that a check has shown that the GPU does not have that kind. An undecided kind is left out."""
_Result = tuple[FaultKind, Finding | None]


class _Level(NamedTuple):
    measure: Measure
    message: str
    evidence: str
    """A format string, which is given the measurement."""


# Each of these is a fault while its measurement is above 0, or above the level at which a user cleared it.
_LEVEL_FAULTS = {
    FaultKind.DOUBLE_BIT_ECC: _Level(
        Measure.ECC_UNCORRECTED,
        "it has had uncorrectable ECC errors since its last reset",
        "the count of volatile uncorrectable errors was {:g}",
    ),
    FaultKind.ROW_REMAP_FAILURE: _Level(
        Measure.REMAP_FAILED, "a row of memory could not be remapped", "the remapping failure flag is set"
    ),
    FaultKind.RESET_REQUIRED: _Level(
        Measure.RESET_WANTED, "its driver asks for a reset or a reboot", "the driver gives a recovery action"
    ),
    FaultKind.SURVIVABILITY: _Level(
        Measure.SURVIVABILITY,
        "it is in survivability mode; flash its firmware",
        "its sysfs folder has survivability_mode",
    ),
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
# Each of these says that the GPU cannot be reached, so a GPU that responds does not have it.
_UNREACHABLE_KINDS = (FaultKind.INIT_FAILED, FaultKind.PCIE_LINK_DOWN)
_LINK_ERROR_COUNTERS = (Measure.LINK_FLIT_ERRORS, Measure.LINK_DATA_ERRORS, Measure.LINK_REPLAYS)


def after_check(
    health: GpuHealth,
    gpu: Gpu,
    values: Measurements,
    rates: Measurements,
    config: AgentConfig,
    at: CheckTime,
    *,
    further_findings: Findings | None = None,
) -> GpuHealth:
    """Apply one health check. `rates` has each counter's rise per second since the previous check."""
    link_error_rate = sum(rates.get(counter, 0) for counter in _LINK_ERROR_COUNTERS)
    if rates.get(Measure.LINK_RECOVERIES) or link_error_rate > MAX_LINK_ERRORS_PER_SECOND:
        health = replace(health, link_errors_at=at.now)
    # The kernel logs an Xid before the driver asks for the reset that the policy has accepted with it.
    if abs(at.now - health.ignored_xid_at) > _RESET_REQUEST_SECONDS or not health.ignored_xid_at:
        health = replace(health, accepted=_lowered_accepted_levels(health.accepted, values))

    findings = {**dict(_findings(health, values, rates, config, at.now)), **(further_findings or {})}
    recovery_wanted = values.get(Measure.RECOVERY_WANTED)  # None if the driver could not be asked.
    stopped_asking = health.awaits_recovery and recovery_wanted is not None
    if gpu.responsive:
        findings |= dict.fromkeys(_UNREACHABLE_KINDS)
        if not recovery_wanted and (health.was_lost or stopped_asking):
            findings[FaultKind.XID] = None

    def continues(entry: HealthFault, severity: Severity) -> bool:
        if entry.expires:
            if at.now > entry.expires and entry.kind not in config.promote_warnings:
                return False
        elif entry.kind in findings:
            finding = findings[entry.kind]
            return finding is not None and finding.severity is severity
        elif entry.kind is FaultKind.XID and recovery_wanted:
            return True
        # Without a finding, an entry ends only when the GPU responds after a reboot or a new binding.
        return entry.epoch == at.epoch or not gpu.responsive

    health = replace(
        health,
        faults=tuple(fault for fault in health.faults if continues(fault, Severity.FAULT)),
        warnings=tuple(warning for warning in health.warnings if continues(warning, Severity.WARNING)),
    )
    # An Xid of the whole GPU explains a request for a reset. A partition's Xid does not, because it leaves
    # the rest of the GPU in service.
    reset_is_explained = any(fault.kind is FaultKind.XID and not fault.device for fault in health.faults)
    for kind, finding in findings.items():
        if finding and not (kind is FaultKind.RESET_REQUIRED and reset_is_explained):
            health = with_entry(health, new_entry(kind, finding, at), finding.severity)

    is_lost = gpu.problem is not None and gpu.problem.kind is UnavailableReason.LOST
    return replace(
        health,
        faults=tuple(map(_needing_reboot, health.faults))
        if values.get(Measure.REBOOT_WANTED)
        else health.faults,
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
    """Clear the faults and warnings, and accept the present level of their counters.

    The next check finds a temperature, a link or survivability mode again if it is still bad.
    """
    kinds = {fault.kind for fault in health.faults if fault.id in fault_ids} - {FaultKind.SURVIVABILITY}
    if FaultKind.XID in kinds:
        kinds.add(FaultKind.RESET_REQUIRED)
    accepted = {
        str(kind): values.get(measure, 0) for kind, (measure, *_) in _LEVEL_FAULTS.items() if kind in kinds
    }
    faults = tuple(fault for fault in health.faults if fault.id not in fault_ids)
    warnings = tuple(warning for warning in health.warnings if warning.id not in fault_ids)
    return replace(
        health, faults=faults, warnings=warnings, accepted={**health.accepted, **accepted}, cleared_at=now
    )


def ended_by_reset(
    health: GpuHealth, fault_ids: Collection[str], gpu: Gpu, values: Measurements
) -> list[HealthFault]:
    """Return those of the faults from before a reset that the GPU no longer shows.

    A reset leaves no trace that the agent could see, so no check would end a fault from an event.
    """
    if not gpu.responsive or values.get(Measure.RECOVERY_WANTED) or values.get(Measure.RESET_WANTED):
        return []
    return [fault for fault in health.faults if fault.id in fault_ids and fault.kind in EVENT_ONLY_KINDS]


def _needing_reboot(fault: HealthFault) -> HealthFault:
    """The driver knows better than an Xid's number whether a reset is enough."""
    if fault.kind in (FaultKind.XID, FaultKind.RESET_REQUIRED):
        return replace(fault, action=more_drastic(fault.action, Action.REBOOT))
    return fault


def _lowered_accepted_levels(accepted: Mapping[str, float], values: Measurements) -> dict[str, float]:
    """An accepted level follows its measurement down, so that new errors after a reset count again."""
    current = {
        str(kind): values[measure] for kind, (measure, *_) in _LEVEL_FAULTS.items() if measure in values
    }
    lowered = {kind: min(level, current.get(kind, level)) for kind, level in accepted.items()}
    return {kind: level for kind, level in lowered.items() if level}


def _findings(
    health: GpuHealth, values: Measurements, rates: Measurements, config: AgentConfig, now: float
) -> Iterator[_Result]:
    for kind, (measure, message, reading) in _LEVEL_FAULTS.items():
        if values.get(measure, 0) > health.accepted.get(kind, 0):
            yield _fault(kind, message, reading.format(values[measure]))
        elif measure in values:
            yield kind, None
    yield from _temperature_findings(values, config)
    if health.link_errors_at == now:
        errors = sum(rates.get(counter, 0) for counter in _LINK_ERROR_COUNTERS)
        evidence = f"{errors:.3g} errors and {rates.get(Measure.LINK_RECOVERIES, 0):.3g} recoveries a second"
        yield _fault(FaultKind.NVLINK_ERRORS, "its NVLinks have errors", evidence)
    elif Measure.LINK_RECOVERIES in values and abs(now - health.link_errors_at) > LINK_QUIET_SECONDS:
        yield FaultKind.NVLINK_ERRORS, None


def _temperature_findings(values: Measurements, config: AgentConfig) -> Iterator[_Result]:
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
            continue
        reached = f"its {sensor.name} reached {celsius:g} °C"
        evidence = f"the {sensor.name} sensor read {celsius:g} °C"
        if celsius > threshold and threshold < limit:
            yield _fault(kind, f"{reached}, and the threshold is {threshold} °C", evidence)
        elif sensor.breaks_limit(celsius, limit):
            yield _fault(kind, f"{reached}, and the card's own limit is {limit:g} °C", evidence)
        elif celsius <= min(threshold, limit) - HYSTERESIS_CELSIUS:
            yield kind, None


def _fault(kind: FaultKind, message: str, evidence: str) -> _Result:
    return kind, Finding(Severity.FAULT, usual_action(kind), message, evidence)

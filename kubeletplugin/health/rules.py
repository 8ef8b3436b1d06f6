"""When a fault begins and when it ends, as pure functions."""

import math
import operator
import secrets
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

from gpuyard.api.health import MAX_FAULTS, FaultKind, XidClass
from gpuyard.domain.agent_config import HealthSettings
from gpuyard.domain.gpu import Gpu, UnavailableReason
from gpuyard.domain.health import DriverEvent, HealthFault
from gpuyard.domain.telemetry import Measure

HYSTERESIS_CELSIUS = 5
LINK_ERRORS_A_SECOND = 100
LINK_QUIET_SECONDS = 600

Measurements = Mapping[str, float]
Finding = tuple[FaultKind, str | None]
"""With what is wrong, or None if it is proven sound. What cannot be told has no finding."""

# Each is a fault while it is above 0, or above the level at which it was last cleared by command.
_LEVELS = {
    FaultKind.DOUBLE_BIT_ECC: (
        Measure.ECC_UNCORRECTED,
        "it has had uncorrectable ECC errors since its last reset",
    ),
    FaultKind.ROW_REMAP_FAILURE: (Measure.REMAP_FAILED, "a row of memory could not be remapped"),
    FaultKind.RESET_REQUIRED: (Measure.RESET_WANTED, "its driver asks for a reset or a reboot"),
    FaultKind.SURVIVABILITY: (Measure.SURVIVABILITY, "it is in survivability mode; flash its firmware"),
}
# A card that slows down holds its core at the limit, so to reach that counts. Memory may run at its own.
_TEMPERATURES = {
    FaultKind.CORE_TEMPERATURE: (
        "core",
        Measure.CORE_TEMPERATURE,
        Measure.CORE_TEMPERATURE_LIMIT,
        operator.ge,
    ),
    FaultKind.MEMORY_TEMPERATURE: (
        "memory",
        Measure.MEMORY_TEMPERATURE,
        Measure.MEMORY_TEMPERATURE_LIMIT,
        operator.gt,
    ),
}
# No check can find these again.
_HEARD = (FaultKind.XID, FaultKind.WEDGED)
_LINK_ERRORS = (Measure.LINK_FLIT_ERRORS, Measure.LINK_DATA_ERRORS, Measure.LINK_REPLAYS)


@dataclass(frozen=True)
class GpuHealth:
    """What is remembered of the card in one slot."""

    gpu_id: str | None = None
    faults: tuple[HealthFault, ...] = ()
    accepted: Mapping[str, float] = field(default_factory=dict)
    """By kind of fault."""
    awaits_recovery: bool = False
    """Whether its driver asked for any, when it last said."""
    was_lost: bool = False
    link_errors_at: float = 0
    xids: Mapping[int, int] = field(default_factory=dict)
    cleared_at: float = 0
    """When a command last cleared a fault."""
    vendor: str | None = None


@dataclass(frozen=True)
class CheckTime:
    now: float
    epoch: str


def classify(incident: DriverEvent, settings: HealthSettings) -> XidClass:
    return (
        settings.xids.get(incident.xid or 0)
        or incident.xid_class
        or settings.unknown_xids
        or XidClass.IGNORED
    )


def is_unclassified(incident: DriverEvent, settings: HealthSettings) -> bool:
    """Whether neither the vendor's table nor the policy says what it is."""
    return not (incident.xid in settings.xids or incident.xid_class or settings.unknown_xids)


def after_driver_event(
    record: GpuHealth, incident: DriverEvent, settings: HealthSettings, at: CheckTime
) -> GpuHealth:
    if (xid := incident.xid) is not None:
        record = replace(record, xids={**record.xids, xid: record.xids.get(xid, 0) + 1})
    if (
        classify(incident, settings) is XidClass.HARDWARE
    ):  # What was seen before it is no evidence of its end.
        record = replace(record, was_lost=False, awaits_recovery=False)
        return _raise(record, incident.kind, incident.message, at, xid, incident.device)
    # Whoever lets a hardware Xid pass also lets pass the reset that it calls for.
    overruled = xid in settings.xids and incident.xid_class in (XidClass.HARDWARE, None)
    if overruled and not _has(record, FaultKind.RESET_REQUIRED):
        return replace(record, accepted={**record.accepted, FaultKind.RESET_REQUIRED: 1})
    return record


def after_check(
    record: GpuHealth,
    gpu: Gpu,
    values: Measurements,
    rates: Measurements,
    settings: HealthSettings,
    at: CheckTime,
) -> GpuHealth:
    """`rates` has how fast each counter has risen since the check before, in a second."""
    link_errors = sum(rates.get(name, 0) for name in _LINK_ERRORS)
    if rates.get(Measure.LINK_RECOVERIES) or link_errors > LINK_ERRORS_A_SECOND:
        record = replace(record, link_errors_at=at.now)
    levels = {str(kind): values[name] for kind, (name, _) in _LEVELS.items() if name in values}
    lowest = {kind: min(level, levels.get(kind, level)) for kind, level in record.accepted.items()}
    record = replace(record, accepted={kind: level for kind, level in lowest.items() if level})
    findings, wish = dict(_findings(record, values, settings, at.now)), values.get(Measure.RECOVERY_WANTED)
    if gpu.responsive and not wish and (record.was_lost or (record.awaits_recovery and wish is not None)):
        findings[FaultKind.XID] = None

    def goes_on(fault: HealthFault) -> bool:
        if fault.kind in findings:
            return findings[fault.kind] is not None
        return fault.epoch == at.epoch or not gpu.responsive or (fault.kind is FaultKind.XID and bool(wish))

    record = replace(record, faults=tuple(filter(goes_on, record.faults)))
    # A partition's Xid leaves the rest of the card in service, so it cannot stand for a wanted reset.
    explained = any(fault.kind is FaultKind.XID and not fault.device for fault in record.faults)
    for kind, message in findings.items():
        if message and not (kind is FaultKind.RESET_REQUIRED and explained):
            record = _raise(record, kind, message, at)
    lost = not gpu.responsive and (
        record.was_lost or bool(gpu.problem and gpu.problem.kind is UnavailableReason.LOST)
    )
    return replace(
        record, was_lost=lost, awaits_recovery=record.awaits_recovery if wish is None else bool(wish)
    )


def without_harmless_xids(
    record: GpuHealth, harmless: Collection[int], values: Measurements, settings: HealthSettings
) -> GpuHealth:
    """An earlier release or policy may have blamed these Xids. They stay while the driver wants recovery."""
    if not values or values.get(Measure.RECOVERY_WANTED):
        return record
    kept = (
        f
        for f in record.faults
        if f.xid not in harmless or settings.xids.get(f.xid or 0) is XidClass.HARDWARE
    )
    return replace(record, faults=tuple(kept))


def after_clear_command(
    record: GpuHealth, ids: Collection[str], values: Measurements, now: float
) -> GpuHealth:
    """A temperature or a link that is still bad is found again by a check."""
    kinds = {fault.kind for fault in record.faults if fault.id in ids} - {FaultKind.SURVIVABILITY}
    kinds |= {FaultKind.RESET_REQUIRED} if FaultKind.XID in kinds else set()
    accepted = {str(kind): values.get(_LEVELS[kind][0], 0) for kind in kinds & _LEVELS.keys()}
    faults = tuple(fault for fault in record.faults if fault.id not in ids)
    return replace(record, faults=faults, accepted={**record.accepted, **accepted}, cleared_at=now)


def for_gpu(record: GpuHealth, card: str, epoch: str) -> GpuHealth:
    """Another card starts afresh, but for what it announced before it was recognised."""
    if record.gpu_id in (None, card):
        return replace(record, gpu_id=card)
    return GpuHealth(card, _heard_in(record, epoch), vendor=record.vendor)


def for_vendor(record: GpuHealth, vendor: str, epoch: str) -> GpuHealth:
    """Another vendor's card is another card, even if it has no identity."""
    if record.vendor in (None, vendor):
        return replace(record, vendor=vendor)
    return GpuHealth(None, _heard_in(record, epoch), vendor=vendor)


def merged(stored: GpuHealth, own: GpuHealth) -> GpuHealth:
    """Two agents overlap in an update, and each may have heard something that the other did not."""
    if stored.gpu_id and own.gpu_id and stored.gpu_id != own.gpu_id:
        return own
    known = set(map(_subject, stored.faults))
    news = [
        f for f in own.faults if f.kind in _HEARD and f.since > stored.cleared_at and _subject(f) not in known
    ]
    xids = {xid: max(stored.xids.get(xid, 0), own.xids.get(xid, 0)) for xid in {*stored.xids, *own.xids}}
    return replace(stored, faults=(*stored.faults, *news)[:MAX_FAULTS], xids=xids)


def _findings(
    record: GpuHealth, values: Measurements, settings: HealthSettings, now: float
) -> Iterator[Finding]:
    for kind, (name, message) in _LEVELS.items():
        if name in values:
            yield kind, message if values[name] > record.accepted.get(kind, 0) else None
    yield from _heat(values, settings)
    if record.link_errors_at == now:
        yield FaultKind.NVLINK_ERRORS, "its NVLinks have errors"
    elif Measure.LINK_RECOVERIES in values and abs(now - record.link_errors_at) > LINK_QUIET_SECONDS:
        yield FaultKind.NVLINK_ERRORS, None


def _heat(values: Measurements, settings: HealthSettings) -> Iterator[Finding]:
    for kind, threshold in (
        (FaultKind.CORE_TEMPERATURE, settings.core_temperature_threshold),
        (FaultKind.MEMORY_TEMPERATURE, settings.memory_temperature_threshold),
    ):
        part, name, limit_name, is_past = _TEMPERATURES[kind]
        celsius, limit = values.get(name), values.get(limit_name, math.inf)
        if celsius is None:
            yield from [(kind, None)] if values.get(Measure.ASLEEP) else ()
        elif celsius > threshold and threshold < limit:
            yield kind, f"its {part} reached {celsius:g} °C, and the threshold is {threshold} °C"
        elif is_past(celsius, limit):
            yield kind, f"its {part} reached {celsius:g} °C, and the card's own limit is {limit:g} °C"
        elif celsius <= min(threshold, limit) - HYSTERESIS_CELSIUS:
            yield kind, None


def _heard_in(record: GpuHealth, epoch: str) -> tuple[HealthFault, ...]:
    return tuple(fault for fault in record.faults if fault.epoch == epoch and fault.kind in _HEARD)


def _subject(fault: HealthFault) -> tuple[FaultKind, int | None, str | None]:
    return fault.kind, fault.xid, fault.device


def _raise(
    record: GpuHealth,
    kind: FaultKind,
    message: str,
    at: CheckTime,
    xid: int | None = None,
    device: str | None = None,
) -> GpuHealth:
    """One that is already there keeps its ID, its time and its words."""
    faults = {_subject(fault): fault for fault in record.faults}
    # Half of the list is kept for the whole card's faults, which those of partitions must not crowd out.
    if len(faults) >= MAX_FAULTS // 2 and (kind, xid, device) not in faults:
        device = None
    new = HealthFault(secrets.token_hex(4), kind, message, at.now, at.epoch, xid, device)
    faults[_subject(new)] = replace(faults.get(_subject(new), new), epoch=at.epoch)
    return replace(record, faults=tuple(faults.values())[:MAX_FAULTS])


def _has(record: GpuHealth, kind: FaultKind) -> bool:
    return any(fault.kind is kind for fault in record.faults)

"""What an event that a driver reports once does to a GPU's health, as pure functions."""

import math
from dataclasses import replace

from gpuyard.api.health import Action, FaultKind, Severity, XidClass
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.health import DriverEvent, Finding
from gpuyard.kubeletplugin.health.gpu_health import CheckTime, GpuHealth, new_entry, with_entry

WARNING_SECONDS = 24 * 3600
"""How long a warning from an event lasts after the event's last occurrence."""
RECENT_SECONDS = 600
"""An event that is read at most this late counts as if it had been read at once."""

# An expiry is rounded up to this, so that an event that keeps recurring rarely changes the stored warning.
_EXPIRY_STEP_SECONDS = 600
_AUTOMATIC_REPAIRS = (Action.RESET, Action.REBOOT)


def classify(event: DriverEvent, config: AgentConfig) -> XidClass | None:
    """The policy's lists come first, then the vendor's table, then the policy's class for unknown Xids.

    None means that nothing says who is to blame, so the event only warns.
    """
    if event.xid is None:
        return event.xid_class
    return config.xids.get(event.xid) or event.xid_class or config.unknown_xids


def after_driver_event(
    health: GpuHealth, event: DriverEvent, config: AgentConfig, at: CheckTime
) -> GpuHealth:
    if event.is_duplicate and not event.evidence:
        return health
    health = _counted(health, event)
    xid_class = classify(event, config)
    if xid_class is XidClass.HARDWARE:
        if not _is_known(health, event):
            # What was seen before this event must not count later as evidence that its fault has ended.
            health = replace(health, was_lost=False, awaits_recovery=False)
        return _with_event(health, event, Severity.FAULT, at)
    if xid_class is None:
        return _with_event(health, event, Severity.WARNING, at)
    # A user who tells us to ignore a hardware Xid also means the reset that the driver then asks for.
    is_overridden = event.xid in config.xids and event.xid_class in (XidClass.HARDWARE, None)
    needed_reset_before = any(fault.kind is FaultKind.RESET_REQUIRED for fault in health.faults)
    if is_overridden and not needed_reset_before:
        accepted = {**health.accepted, FaultKind.RESET_REQUIRED: 1}
        return replace(health, accepted=accepted, ignored_xid_at=at.now)
    return health


def after_late_event(
    health: GpuHealth, event: DriverEvent, config: AgentConfig, at: CheckTime, *, is_confirmed: bool
) -> GpuHealth:
    """Apply an event from before the agent started. The GPU may have been reset or cleared since.

    `is_confirmed` says that the GPU does not respond now, or that its driver asks for a recovery.
    """
    occurred = min(event.occurred or at.now, at.now)
    then = replace(at, now=occurred)
    if _is_known(health, event):
        return _with_evidence(health, event)
    if occurred <= health.cleared_at:
        return _counted(health, event)
    # An earlier agent has dealt with a duplicate, but may not have known how serious it was.
    is_recent = at.now - occurred <= RECENT_SECONDS and not event.is_duplicate
    xid_class = classify(event, config)
    if is_recent or (xid_class is XidClass.HARDWARE and is_confirmed):
        return after_driver_event(health, event, config, then)
    health = _counted(health, event)
    if xid_class not in (XidClass.HARDWARE, None) or at.now - occurred > WARNING_SECONDS:
        return health
    if xid_class is XidClass.HARDWARE and event.action in _AUTOMATIC_REPAIRS:
        message = f"{event.message}; the GPU responds now, and may have been reset since"
        event = replace(event, message=message, action=Action.VALIDATE)
    return _with_event(health, event, Severity.WARNING, then)


def _is_known(health: GpuHealth, event: DriverEvent) -> bool:
    """Return whether another source has already made this very event a fault."""
    return event.is_duplicate and any(
        (fault.kind, fault.xid) == (event.kind, event.xid) for fault in health.faults
    )


def _with_evidence(health: GpuHealth, event: DriverEvent) -> GpuHealth:
    faults = tuple(
        replace(fault, evidence=fault.evidence or event.evidence)
        if (fault.kind, fault.xid) == (event.kind, event.xid)
        else fault
        for fault in health.faults
    )
    return replace(health, faults=faults)


def _counted(health: GpuHealth, event: DriverEvent) -> GpuHealth:
    if event.xid is None or event.is_duplicate:
        return health
    return replace(health, xids={**health.xids, event.xid: health.xids.get(event.xid, 0) + event.count})


def _with_event(health: GpuHealth, event: DriverEvent, severity: Severity, at: CheckTime) -> GpuHealth:
    action = event.action
    if severity is Severity.FAULT and action in (Action.NONE, Action.RESTART_APPLICATION):
        action = Action.RESET  # The policy has made this Xid a hardware fault.
    entry = new_entry(event.kind, Finding(severity, action, event.message, event.evidence), at)
    entry = replace(entry, xid=event.xid, device=event.device)
    if severity is Severity.WARNING:
        steps = math.ceil((at.now + WARNING_SECONDS) / _EXPIRY_STEP_SECONDS)
        entry = replace(entry, expires=steps * _EXPIRY_STEP_SECONDS)
    return with_entry(health, entry, severity)

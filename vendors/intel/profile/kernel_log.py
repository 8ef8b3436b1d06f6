"""Parses the lines that the xe and i915 drivers write to the kernel's log when a GPU hangs or is reset."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpuyard.api.health import Action, FaultKind, XidClass
from gpuyard.domain.health import DriverEvent, GpuProcess
from gpuyard.domain.kernel_log.events import (
    ADDRESS,
    MAX_PROCESS_NAME,
    LinePairs,
    LogEvent,
    Subject,
    as_evidence,
)
from gpuyard.domain.text import printable
from gpuyard.vendors.intel.profile.models import VENDOR

_PREFIX = re.compile(
    rf"(?P<driver>xe|i915) (?P<address>{ADDRESS}): (?:\[drm\] )?(?:\*ERROR\* )?(?:Tile[0-9]: )?(?:GT[0-9]: )?"
)
_PROCESS = re.compile(r",? in (?P<name>.*) \[(?P<pid>-?[0-9]{1,10})\]", re.DOTALL)

_HANG = DriverEvent(
    "",
    FaultKind.ENGINE_HANG,
    "a program's work hung an engine, and was lost",
    xid_class=XidClass.APPLICATION,
    action=Action.RESTART_APPLICATION,
)
_RESET = DriverEvent(
    "",
    FaultKind.DRIVER_RESET,
    "its driver has reset it, and all work on it was lost",
    xid_class=None,
    action=Action.VALIDATE,
)
_WEDGED = DriverEvent("", FaultKind.WEDGED, "its driver has given it up as wedged")
# Both drivers give a GPU up when its reset fails, so this is the fault that their uevent then reports.
_RESET_FAILED = replace(_WEDGED, message="its driver could not reset it")

# A line about a hang names the process after the part that its pattern matches.
_LINES = {
    "xe": (
        (re.compile(r"Timedout job: seqno=[0-9]+,(?: \w+=-?[0-9]+,)+ flags=0x[0-9a-f]+"), _HANG),
        (re.compile(r"Engine reset: (?:engine_class|guc_id)=.*"), _HANG),
        (re.compile(r"reset started$"), _RESET),
        (re.compile(r"reset failed \([^)]*\)$"), _RESET_FAILED),
        (re.compile(r"CRITICAL: Xe has declared device \S+ as wedged\."), _WEDGED),
    ),
    "i915": (
        (re.compile(r"GPU HANG: ecode [0-9]+:[0-9a-fx]+:[0-9a-fx]+"), _HANG),
        (re.compile(r"Resetting chip for .*"), _RESET),
        (re.compile(r"Resetting [a-z]{3,4}[0-9]+ for .*"), _HANG),
        (re.compile(r"Failed to reset chip"), _RESET_FAILED),
    ),
}


class IntelLineParser:
    prefixes: tuple[str, ...] = ("xe ", "i915 ")
    kernel_drivers: tuple[str, ...] = ("xe", "i915")

    def __init__(self) -> None:
        self._pairs = LinePairs()

    def parse(self, text: str, seconds: float) -> Sequence[LogEvent]:
        prefix = _PREFIX.match(text)
        if not prefix:
            return ()
        address = prefix["address"]
        for pattern, template in _LINES[prefix["driver"]]:
            if line := pattern.match(text, prefix.end()):
                event = replace(template, address=address, evidence=as_evidence(text[: line.end()]))
                if template is _HANG:
                    # One line tells of the hang and names the process, and another of the engine's reset.
                    is_second = self._pairs.is_second(address, pattern.pattern, seconds)
                    event = replace(event, process=_process(text[line.end() :]), is_duplicate=is_second)
                return [LogEvent(event, Subject.GPU, VENDOR)]
        return ()


def _process(text: str) -> GpuProcess | None:
    """The last number in brackets is the driver's, whatever the name has in it. -1 means no process."""
    found = _PROCESS.match(text)
    if not found or int(found["pid"]) <= 0:
        return None
    return GpuProcess(int(found["pid"]), printable(found["name"][:MAX_PROCESS_NAME]))

"""Parses the lines that NVIDIA's GPU and NVSwitch drivers write to the kernel's log."""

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
from gpuyard.vendors.nvidia.profile import xids
from gpuyard.vendors.nvidia.profile.readings import VENDOR

# The driver leaves the function out of these addresses. A GPU is always function 0.
_SLOT = r"(?:PCI:)?(?P<slot>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})(?:\.[0-7])?"
_INSTANCE = r"(?: GPU-I:(?P<gpu_instance>[0-9]{1,5})(?: GPU-CI:(?P<compute_instance>[0-9]{1,5}))?)?"
_XID = re.compile(rf"NVRM: Xid \({_SLOT}{_INSTANCE}\): (?P<xid>[0-9]{{1,4}})(?:, |,?$)")
_PID = re.compile(r"pid=(?:(?P<pid>[0-9]{1,10})|'?<unknown>'?), (?P<named>name=)?")
_UUID = re.compile(rf"NVRM: GPU at {_SLOT}: (?P<uuid>GPU-[0-9a-f-]{{36}})")
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: ([0-9A-Za-z]{1,40})")
_OFF_BUS = re.compile(rf"NVRM: GPU (?:at )?{_SLOT}(?:: GPU)? has fallen off the bus")
_INIT_FAILED = re.compile(rf"NVRM: GPU {_SLOT}: RmInitAdapter failed!")
# /dev/kmsg has these three lines as one record, and a syslog has them as three.
_PROBE_START = re.compile(rf"NVRM: The NVIDIA GPU {_SLOT}")
_PROBE_OFF_BUS = re.compile(
    rf"{_PROBE_START.pattern}\s+(?:NVRM: )?\(PCI ID: [0-9a-f:]{{9}}\) installed in this system has\s+"
    r"(?:NVRM: )?fallen off the bus"
)
_PROBE_CONTINUATIONS = ("NVRM: (PCI ID: ", "NVRM: fallen off the bus")
_SXID = re.compile(
    rf"nvidia-nvswitch[0-9]{{1,3}}: SXid \(PCI:(?P<address>{ADDRESS})\): (?P<sxid>[0-9]{{1,5}}), "
    r"(?:(?P<fatal>Fatal)|(?P<detail>Severity [0-9]|Data |SOE HALT data))?"
)

# Each of these is longer than a process's name can be.
_NVLINK_FATAL = re.compile(r"\w+ +Fatal +XC[01] +i[0-9]+ +Link ")
_NVLINK_NOT_FATAL = re.compile(r"\w+ +Nonfatal +XC[01] +i[0-9]+ +Link ")
_CONTAINMENT = re.compile(r"RST: (?P<now>Yes|No), D-RST: (?P<drained>Yes|No)")
_RECOVERY = re.compile(r"GPU recovery action changed from 0x\w+ \([^)]*\) to 0x(?P<action>[0-9a-f]{1,8}) ")

_OFF_BUS_XID = 79
_CONTAINED_XID = 94
_NVLINK_XIDS = range(144, 151)
_RECOVERY_XID = 154
_RECOVERY_ACTIONS = {1: Action.RESET, 2: Action.REBOOT, 4: Action.RESET}
_ALWAYS_FATAL_SXIDS = frozenset((12020, 22003, 22011, *range(23001, 23018)))
_MAX_IDENTITIES = 256


class NvidiaLineParser:
    prefixes: tuple[str, ...] = ("NVRM: ", "nvidia-nvswitch")
    kernel_drivers: tuple[str, ...] = ("nvidia",)

    def __init__(self) -> None:
        self._identities: dict[str, tuple[str, str | None]] = {}
        """The UUID and the serial that the log has given for each address."""
        self._last_identified: str | None = None
        self._probe_message = ""
        self._pairs = LinePairs()

    def parse(self, text: str, seconds: float) -> Sequence[LogEvent]:
        if self._probe_message and text.startswith(_PROBE_CONTINUATIONS):
            text = f"{self._probe_message} {text}"
        self._probe_message = ""
        if line := _XID.match(text):
            return self._xid(line, seconds)
        if line := _SXID.match(text):
            return () if line["detail"] else [LogEvent(_sxid(line), Subject.SWITCH, VENDOR)]
        if line := _OFF_BUS.match(text) or _PROBE_OFF_BUS.match(text):
            if self._pairs.is_second(_address(line), "no Xid", seconds):
                return ()
            return [
                self._found(replace(xids.incident(_address(line), _OFF_BUS_XID), evidence=as_evidence(text)))
            ]
        if line := _INIT_FAILED.match(text):
            # The driver tries again whenever the GPU is next opened, and often succeeds. So this only warns.
            event = DriverEvent(_address(line), FaultKind.INIT_FAILED, "its driver failed to start it")
            return [self._found(replace(event, xid_class=None, evidence=as_evidence(text)))]
        if _PROBE_START.match(text):
            self._probe_message = text[:200]
        else:
            self._note_identity(text)
        return ()

    def _xid(self, line: re.Match[str], seconds: float) -> Sequence[LogEvent]:
        address, xid = _address(line), int(line["xid"])
        if xid == _OFF_BUS_XID and self._pairs.is_second(address, "Xid", seconds):
            return ()
        process, detail = _split_process(line.string[line.end() :])
        ids = [int(number) for number in line.group("gpu_instance", "compute_instance") if number]
        event = replace(
            xids.incident(address, xid, *ids), evidence=as_evidence(line[0] + detail), process=process
        )
        if xid in _NVLINK_XIDS:
            if _NVLINK_FATAL.search(detail):
                message = f"Xid {xid}: a fatal NVLink error"
                event = replace(event, message=message, xid_class=XidClass.HARDWARE, action=Action.RESET)
            elif _NVLINK_NOT_FATAL.search(detail):
                event = replace(event, message=f"Xid {xid}: an NVLink error that was not fatal")
        elif xid == _RECOVERY_XID and (recovery := _RECOVERY.search(detail)):
            if action := _RECOVERY_ACTIONS.get(int(recovery["action"], 16)):
                event = replace(event, action=action)
                return self._found(event), self._found(_reset_required(event, action), is_polled=True)
        elif xid == _CONTAINED_XID and (wish := _CONTAINMENT.search(detail)) and "Yes" in wish[0]:
            request = _reset_required(event, Action.RESET)
            return self._found(event), self._found(request, is_polled=wish["now"] == "No")
        return [self._found(event)]

    def _found(self, event: DriverEvent, *, is_polled: bool = False) -> LogEvent:
        uuid, serial = self._identities.get(event.address, (None, None))
        return LogEvent(event, Subject.GPU, VENDOR, uuid, serial, is_polled)

    def _note_identity(self, text: str) -> None:
        """The driver prints a GPU's UUID before its first Xid, and its serial on the next line."""
        address, self._last_identified = self._last_identified, None
        if (line := _UUID.match(text)) and len(self._identities) < _MAX_IDENTITIES:
            self._last_identified = _address(line)
            self._identities[self._last_identified] = line["uuid"], None
        elif address and (line := _SERIAL.match(text)):
            self._identities[address] = self._identities[address][0], line[1]


def _address(line: re.Match[str]) -> str:
    return f"{line['slot']}.0"


def _split_process(text: str) -> tuple[GpuProcess | None, str]:
    """Split `pid=1, name=a, detail` into the process and the detail.

    A name may have commas. It is taken to end at the last one that it could end at, so that no part of it is
    ever taken for the driver's words.
    """
    fields = _PID.match(text)
    if not fields:
        return None, text
    name, detail = "", text[fields.end() :]
    if fields["named"]:
        end = detail.rfind(", ", 0, MAX_PROCESS_NAME + len(", "))
        name, detail = (detail[:end], detail[end + len(", ") :]) if end >= 0 else detail.partition(", ")[::2]
    pid = int(fields["pid"] or 0)
    name = "" if name == "<unknown>" else printable(name[:MAX_PROCESS_NAME])
    return GpuProcess(pid or None, name) if pid or name else None, detail


def _reset_required(cause: DriverEvent, action: Action) -> DriverEvent:
    message = f"its driver asks for a {action.lower()}"
    return DriverEvent(
        cause.address, FaultKind.RESET_REQUIRED, message, action=action, evidence=cause.evidence
    )


def _sxid(line: re.Match[str]) -> DriverEvent:
    sxid = int(line["sxid"])
    blame: XidClass | None = None
    if sxid in _ALWAYS_FATAL_SXIDS:
        blame, action, effect = XidClass.HARDWARE, Action.REBOOT, "an error that is fatal to the whole fabric"
    elif line["fatal"]:
        action, effect = Action.INSPECT, "an error that may be fatal to some of its links"
    else:
        action, effect = Action.NONE, "an error that is not known to be fatal"
    return DriverEvent(
        line["address"],
        FaultKind.SXID,
        f"SXid {sxid}: the NVSwitch {line['address']} had {effect}",
        xid_class=blame,
        action=action,
        evidence=as_evidence(line.string),
    )

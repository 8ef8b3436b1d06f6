"""Parses the kernel's lines about PCIe errors and links, and about the network adapters next to GPUs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuyard.api.health import Action, FaultKind, XidClass
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.kernel_log.events import ADDRESS, LinePairs, LogEvent, Subject, as_evidence

DEVICE_LINE = re.compile(rf"(?P<driver>[\w-]{{1,32}}) (?P<address>{ADDRESS})(?::pcie[0-9a-f]{{1,4}})?: ")
"""The start of every line that a driver prints about a PCI device."""


class _Meaning(NamedTuple):
    kind: FaultKind
    blame: XidClass | None
    action: Action
    message: str


_FATAL = _Meaning(FaultKind.PCIE_FATAL_ERROR, XidClass.HARDWARE, Action.REBOOT, "a fatal PCIe error")
_NOT_FATAL = _Meaning(FaultKind.PCIE_ERRORS, None, Action.INSPECT, "a PCIe error that was not corrected")
_CORRECTED = _Meaning(FaultKind.PCIE_ERRORS, XidClass.IGNORED, Action.NONE, "a PCIe error that was corrected")
# Recovery also counts as failed whenever the device's driver has no handler for it, so this only warns.
_NOT_RECOVERED = _NOT_FATAL._replace(message="the kernel could not recover from a PCIe error")
_LINK_DOWN = _Meaning(FaultKind.PCIE_LINK_DOWN, XidClass.HARDWARE, Action.REBOOT, "its PCIe link went down")
_CONTAINED = _LINK_DOWN._replace(message="its PCIe link was taken down to contain an error")
# A slot may be narrow by design. The periodic check knows whether this one used to be wider.
_NARROW = _Meaning(
    FaultKind.PCIE_LINK_NARROW, XidClass.IGNORED, Action.NONE, "its PCIe link is narrower than the card's"
)
_NIC_POWER = _Meaning(
    FaultKind.RDMA_PORT_DEGRADED, None, Action.INSPECT, "its network adapter's slot gives too little power"
)
_NIC_HOT = _NIC_POWER._replace(message="its network adapter's cable module is too hot")

# Older kernels say "Corrected" for "Correctable", and "received:" for "message received from".
_SEVERITY = r"(?P<severity>Correct(?:able|ed)|Uncorrect(?:able|ed) \((?:Non-)?Fatal\))"
_BUS_ERROR = re.compile(rf"(?:AER: )?PCIe Bus Error: severity={_SEVERITY}")
_ERROR_MESSAGE = re.compile(
    rf"AER: (?:Multiple )?{_SEVERITY} error (?:message received from|received:) (?P<source>{ADDRESS})"
)
_BANDWIDTH = re.compile(
    r"[0-9.]+ Gb/s available PCIe bandwidth, limited by [^x]{1,30}x(?P<width>[0-9]{1,2}) link at \S+ "
    r"\(capable of [^x]{1,60}x(?P<capable>[0-9]{1,2}) link\)"
)
_PORT_LINES = (
    (re.compile(r"DPC:? containment event"), _CONTAINED),
    (re.compile(r"(?:pciehp: )?Slot\([^)]{1,20}\): (?:Link Down(?!/Up)|Card not present)"), _LINK_DOWN),
    (re.compile(r"AER: [Dd]evice recovery failed"), _NOT_RECOVERED),
)
_MLX5_SOURCE = r"(?:\w+:[0-9]+:\(pid [0-9]+\): )?"
_MLX5_LINES = (
    (re.compile(rf"{_MLX5_SOURCE}Detected insufficient power on the PCIe slot"), _NIC_POWER),
    (re.compile(rf"{_MLX5_SOURCE}Port module event.*High Temperature"), _NIC_HOT),
)

# Where the firmware handles PCIe errors, the kernel prints its report with one field on each line.
_FIRMWARE_FIELD = re.compile(
    r"\{[0-9]+\}\[Hardware Error\]: +(?:Error [0-9]+, )?(event severity|type|section_type|device_id): (.*)"
)
_FIRMWARE_SEVERITIES = {"fatal": _FATAL, "recoverable": _NOT_FATAL, "corrected": _CORRECTED}


class PcieParser:
    """Is given every record, because a line about a device begins with the name of any driver."""

    def __init__(self) -> None:
        self._pairs = LinePairs()
        self._firmware_severity = ""
        self._in_pcie_section = False

    def parse(self, text: str, seconds: float) -> Sequence[LogEvent]:
        if text.startswith("{"):
            return self._firmware_field(text)
        line = DEVICE_LINE.match(text)
        if not line:
            return ()
        address, rest = line["address"], text[line.end() :]
        if error := _BUS_ERROR.match(rest) or _ERROR_MESSAGE.match(rest):
            # The port that received a message may have other devices under it, so the sender is what counts.
            source = error.groupdict().get("source", address)
            meaning = _aer_meaning(error["severity"])
            is_second = self._pairs.is_second((source, meaning), error.re.pattern, seconds)
            return () if is_second else [_event(source, meaning, text)]
        if link := _BANDWIDTH.match(rest):
            return [_event(address, _NARROW, text)] if int(link["width"]) < int(link["capable"]) else ()
        is_nic = line["driver"] == "mlx5_core"
        for pattern, meaning in _MLX5_LINES if is_nic else _PORT_LINES:
            if pattern.match(rest):
                # The process that mlx5 names is only whichever one the interrupt came upon.
                evidence = re.sub(r"\(pid [0-9]+\):", "", text)
                return [_event(address, meaning, evidence, Subject.NIC if is_nic else Subject.PCI_DEVICE)]
        return ()

    def _firmware_field(self, text: str) -> Sequence[LogEvent]:
        field = _FIRMWARE_FIELD.match(text)
        if not field:
            return ()
        name, value = field[1], field[2].strip()
        if name == "section_type":
            self._in_pcie_section = value == "PCIe error"
        elif name != "device_id":
            self._firmware_severity = value
        elif self._in_pcie_section and re.fullmatch(ADDRESS, value):
            self._in_pcie_section = False
            meaning = _FIRMWARE_SEVERITIES.get(self._firmware_severity, _CORRECTED)
            evidence = f"[Hardware Error]: type: {self._firmware_severity}, PCIe error, device_id: {value}"
            return [_event(value, meaning, evidence)]
        return ()


def _aer_meaning(severity: str) -> _Meaning:
    if severity.startswith("Correct"):
        return _CORRECTED
    return _NOT_FATAL if "Non-" in severity else _FATAL


def _event(address: str, meaning: _Meaning, text: str, subject: Subject = Subject.PCI_DEVICE) -> LogEvent:
    event = DriverEvent(
        address,
        meaning.kind,
        meaning.message,
        xid_class=meaning.blame,
        action=meaning.action,
        evidence=as_evidence(text),
    )
    return LogEvent(event, subject)

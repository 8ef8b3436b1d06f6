"""Gathers the events in a saved kernel log into findings, with one for each error of each device."""

from dataclasses import dataclass, field, replace

from gpuyard.api.health import Action, FaultKind, Severity, XidClass
from gpuyard.api.json_types import Json
from gpuyard.domain.health import GpuProcess
from gpuyard.domain.kernel_log.events import LogEvent, Subject
from gpuyard.domain.kernel_log.pasted import pasted_records
from gpuyard.domain.kernel_log.topology import LoggedTopology
from gpuyard.domain.pci import pci_order
from gpuyard.domain.physicalgpu_status import without_unknowns
from gpuyard.domain.text import printable
from gpuyard.vendors.kernel_log import KernelLogParser

MAX_PROCESSES = 8

SEVERITIES: dict[XidClass | None, str] = {
    XidClass.HARDWARE: Severity.FAULT.value,
    None: Severity.WARNING.value,
    XidClass.APPLICATION: "Application",
    XidClass.IGNORED: "Info",
}
"""The gravest comes first."""


@dataclass
class LogFinding:
    found: LogEvent
    """The first occurrence."""
    first: str | None
    last: str | None = None
    count: int = 0
    processes: list[GpuProcess] = field(default_factory=list)

    @property
    def severity(self) -> str:
        return SEVERITIES[self.found.event.xid_class]

    def to_json(self) -> Json:
        event = self.found.event
        processes = [
            without_unknowns({"pid": each.pid, "name": each.name or None}) for each in self.processes
        ]
        return without_unknowns(
            {
                "kind": event.kind,
                "severity": self.severity,
                "xid": event.xid,
                "address": event.address,
                "subject": self.found.subject,
                "instance": list(event.partition_ids) or None,
                "uuid": self.found.uuid,
                "serial": self.found.serial,
                "count": self.count,
                "first": self.first,
                "last": self.last,
                "processes": processes or None,
                "action": event.action,
                "message": event.message,
                "evidence": event.evidence,
            }
        )


@dataclass
class Diagnosis:
    findings: list[LogFinding] = field(default_factory=list)
    kernel_records: int = 0
    skipped_records: int = 0
    """How many records quote a GPU driver's error, but do not show that they are the kernel's."""


def diagnose_log(data: bytes) -> Diagnosis:
    diagnosis = Diagnosis()
    parser = KernelLogParser()
    quoted = KernelLogParser()
    topology = LoggedTopology(parser.kernel_drivers)
    findings: dict[tuple[object, ...], LogFinding] = {}
    for record in pasted_records(data, parser.prefixes):
        if not record.from_kernel:
            starts = [start for start in map(record.text.find, parser.prefixes) if start >= 0]
            diagnosis.skipped_records += any(quoted.parse(record.text[start:], 0) for start in starts)
            continue
        diagnosis.kernel_records += 1
        topology.read(record.text)
        for found in parser.parse(record.text, record.seconds):
            _add(findings, found, record.time and printable(record.time))
            if found.subject is Subject.GPU:
                topology.add_gpu(found.event.address)
    located = [each for finding in findings.values() for each in _located(finding, topology)]
    faulty = {_gpu(each.found): each.found.event.action for each in located if _is_xid_fault(each.found)}
    diagnosis.findings = sorted(
        (each for each in located if not _is_explained(each.found, faulty)), key=_order
    )
    return diagnosis


def _add(findings: dict[tuple[object, ...], LogFinding], found: LogEvent, time: str | None) -> None:
    event = found.event
    key = (*_gpu(found), event.kind, event.message, event.action, event.partition_ids)
    finding = findings.setdefault(key, LogFinding(found, time))
    finding.last = time
    finding.count += not event.is_duplicate
    if event.process and event.process not in finding.processes and len(finding.processes) < MAX_PROCESSES:
        finding.processes.append(event.process)


def _located(finding: LogFinding, topology: LoggedTopology) -> list[LogFinding]:
    """Return a PCIe error once for each GPU that it concerns, or as it is if the log does not tell."""
    found = finding.found
    gpus = topology.gpus_at(found.event.address) if found.subject is Subject.PCI_DEVICE else None
    if gpus is None:
        return [finding]
    return [replace(finding, found=LogEvent(replace(found.event, address=address))) for address in gpus]


def _gpu(found: LogEvent) -> tuple[str, str | None]:
    return found.event.address, found.uuid


def _is_xid_fault(found: LogEvent) -> bool:
    event = found.event
    return event.kind is FaultKind.XID and event.xid_class is XidClass.HARDWARE and not event.partition_ids


def _is_explained(found: LogEvent, faulty: dict[tuple[str, str | None], Action]) -> bool:
    """A request for a reset is no finding of its own where an Xid calls for as much."""
    event = found.event
    return event.kind is FaultKind.RESET_REQUIRED and faulty.get(_gpu(found)) in (event.action, Action.REBOOT)


def _order(finding: LogFinding) -> tuple[int, tuple[int, str]]:
    return list(SEVERITIES.values()).index(finding.severity), pci_order(finding.found.event.address)

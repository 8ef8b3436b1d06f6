"""Prints the table of `gpuyard diagnose`, followed by each finding's details."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuyard.api.health import Severity
from gpuyard.cli.gpuyard.diagnose.findings import Diagnosis, LogFinding
from gpuyard.domain.kernel_log.events import Subject

_HEADINGS = ("#", "SEVERITY", "KIND", "XID", "PCI ADDRESS", "COUNT", "FIRST", "LAST", "ACTION")
_COLOURS: dict[str, str] = {Severity.FAULT: "red", Severity.WARNING: "yellow"}
_SUBJECTS = {
    Subject.PCI_DEVICE: "The log does not say whether this address is a GPU's, or a port's above one.",
    Subject.SWITCH: "The address is a switch's. This concerns every GPU that is linked through it.",
    Subject.NIC: "The address is a network adapter's. This concerns the GPUs next to it.",
}


def print_diagnosis(diagnosis: Diagnosis) -> None:
    console = Console(width=1000, highlight=False)
    records = f"Kernel records: {diagnosis.kernel_records:,}"
    if not diagnosis.findings:
        console.print(f"{records}; none shows a problem with a GPU")
        return
    table = Table(*_HEADINGS, box=None, pad_edge=False)
    for number, finding in enumerate(diagnosis.findings, 1):
        event = finding.found.event
        cells = event.kind, event.xid, event.address, finding.count, finding.first, finding.last, event.action
        severity = Text(finding.severity, _COLOURS.get(finding.severity, ""))
        table.add_row(str(number), severity, *(Text("-" if cell is None else str(cell)) for cell in cells))
    console.print(table)
    for number, finding in enumerate(diagnosis.findings, 1):
        # rich would read a plain string as markup.
        console.print(Text(f"\n{number}. " + "\n   ".join(_details(finding))))
    counts = Counter(finding.severity for finding in diagnosis.findings)
    console.print(f"\n{records}; faults: {counts[Severity.FAULT]}; warnings: {counts[Severity.WARNING]}")


def _details(finding: LogFinding) -> Iterator[str]:
    found = finding.found
    yield found.event.message
    if found.subject in _SUBJECTS:
        yield _SUBJECTS[found.subject]
    if found.uuid:
        yield f"Card: {found.uuid}" + (f", serial {found.serial}" if found.serial else "")
    if found.event.partition_ids:
        yield f"Instance: {'/'.join(map(str, found.event.partition_ids))}"
    if finding.processes:
        names = (f"{process.name} [{process.pid or '?'}]".lstrip() for process in finding.processes)
        yield f"Processes: {', '.join(names)}"
    yield f"Evidence: {found.event.evidence}"

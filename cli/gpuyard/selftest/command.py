"""`gpuyard selftest`."""

import json
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.gpuyard.host_health import NO_GPU
from gpuyard.cli.options import option, seconds_option
from gpuyard.domain.text import printable
from gpuyard.vendors import registry
from gpuyard.vendors.hardware import platforms
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.selftest.inspector import Finding, Outcome

if TYPE_CHECKING:  # Every command would pay for the import.
    from gpuyard.cli.gpuyard.selftest.steps import VendorSelftest


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def selftest(
    host_root: options.HostRoot = Path("/"),
    output: Annotated[
        Output, option("--output", "What to print.", "-o", case_sensitive=False)
    ] = Output.TABLE,
    save: Annotated[
        Path | None,
        option("--save", "Write what the host answered to this file, for a bug report.", metavar="FILE"),
    ] = None,
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
    timeout: Annotated[float, seconds_option("--timeout", "How long all of the checks may take.")] = 55,
) -> None:
    """Check gpuyard against this host's GPUs and their vendor's tool. Needs no cluster."""
    import asyncio

    with tempfile.TemporaryDirectory(prefix="gpuyard-selftest-") as scratch:
        (hooks := Path(scratch, "hooks")).mkdir()
        host = Host(host_root.resolve(), None, driver_root, driver_timeout, hook_dir=hooks)
        tests = asyncio.run(_run(host, Path(scratch), timeout))
        findings = [*_about_the_host(host, tests), *(finding for test in tests for finding in test.findings)]
        passed = not any(finding.result is Outcome.FAILED for finding in findings)
        if output is Output.JSON:
            scans = {test.vendor: [round(s, 4) for s in test.scan_seconds] for test in tests if test.gpus}
            document = {"passed": passed, "scanSeconds": scans, "checks": list(map(asdict, findings))}
            print(json.dumps(document, indent=2))
        else:
            _print_table(findings, passed=passed)
        if save:
            from gpuyard.cli.gpuyard.selftest.recording import record
            from gpuyard.vendors.selftest.bundle import write_bundle

            write_bundle(save, record(host, tests, findings))
            print(f"Saved {save}. To replay it: gpuyard simulate create DIR --bundle {save}", file=sys.stderr)
    raise typer.Exit(0 if passed else 1)


async def _run(host: Host, scratch: Path, seconds: float) -> list["VendorSelftest"]:
    import asyncio

    from gpuyard.cli.gpuyard.selftest.steps import VendorSelftest

    tests = [VendorSelftest(vendor, host, scratch / vendor) for vendor in registry.VENDORS]
    await asyncio.gather(*(test.run(seconds) for test in tests))
    return tests


def _about_the_host(host: Host, tests: Sequence["VendorSelftest"]) -> list[Finding]:
    """A run that has tested nothing must not pass."""
    reason = platforms.unsupported(host)
    if not any(test.gpus for test in tests):
        # A scan that did not finish has a finding of its own, and says nothing of the bus.
        reason = reason or (NO_GPU if all(test.scan_seconds for test in tests) else None)
    elif not any(test.has_tested_a_gpu for test in tests):
        reason = reason or "None of the GPUs on the PCI bus can be tested from here."
    return [Finding(None, "host", None, Outcome.FAILED, reason)] if reason else []


def _print_table(findings: Sequence[Finding], *, passed: bool) -> None:
    rows = [("RESULT", "VENDOR", "CHECK", "GPU", "DETAIL")]
    rows += [
        (
            f.result.upper() if f.result is Outcome.FAILED else f.result,
            f.vendor or "-",
            f.check,
            f.gpu or "-",
            f.message,
        )
        for f in findings
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    for *cells, detail in rows:
        print(*map(str.ljust, cells, widths), printable(detail), sep="  ")
    counts = Counter(finding.result for finding in findings)
    tally = ", ".join(f"{outcome}: {counts[outcome]}" for outcome in Outcome if counts[outcome])
    print(f"\nThe selftest has {'passed' if passed else 'FAILED'} ({tally}).")

"""The flags of `gpuyard selftest`, and its output."""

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

if TYPE_CHECKING:  # Every command of gpuyard would pay for this import.
    from gpuyard.cli.gpuyard.selftest.steps import VendorSelftest


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def selftest(
    host_root: options.HostRoot = Path("/"),
    output: Annotated[
        Output,
        option(
            "--output",
            "Print the results in this format.",
            "-o",
            metavar="|".join(Output),
            case_sensitive=False,
        ),
    ] = Output.TABLE,
    save: Annotated[
        Path | None,
        option("--save", "Save the host's hardware data to this file, for a bug report.", metavar="FILE"),
    ] = None,
    driver_root: options.DriverRoot = None,
    driver_timeout: options.DriverTimeout = 10,
    timeout: Annotated[
        float, seconds_option("--timeout", "Fail if the checks together take longer than this.")
    ] = 55,
) -> None:
    """Check gpuyard against this host's GPUs and their vendor's own tool. This needs no cluster."""
    import asyncio

    with tempfile.TemporaryDirectory(prefix="gpuyard-selftest-") as scratch:
        hook_folder = Path(scratch, "hooks")
        hook_folder.mkdir()
        host = Host(host_root.resolve(), None, driver_root, driver_timeout, hook_dir=hook_folder)
        tests = asyncio.run(_test_all_vendors(host, Path(scratch), timeout))
        findings = _host_findings(host, tests)
        for test in tests:
            findings += test.findings
        passed = all(finding.result is not Outcome.FAILED for finding in findings)
        if output is Output.JSON:
            _print_json(tests, findings, passed=passed)
        else:
            _print_table(findings, passed=passed)
        if save:
            from gpuyard.cli.gpuyard.selftest.recording import record_bundle
            from gpuyard.vendors.selftest.bundle import write_bundle

            write_bundle(save, record_bundle(host, tests, findings))
            print(f"Saved {save}. To replay it: gpuyard simulate create DIR --bundle {save}", file=sys.stderr)
    raise typer.Exit(0 if passed else 1)


async def _test_all_vendors(host: Host, scratch: Path, seconds: float) -> list["VendorSelftest"]:
    import asyncio

    from gpuyard.cli.gpuyard.selftest.steps import VendorSelftest

    tests = [VendorSelftest(vendor, host, scratch / vendor) for vendor in registry.VENDORS]
    await asyncio.gather(*(test.run(seconds) for test in tests))
    return tests


def _host_findings(host: Host, tests: Sequence["VendorSelftest"]) -> list[Finding]:
    """Fail on an unsupported platform, and fail a run that has tested nothing."""
    problem = platforms.unsupported(host)
    if not problem and not any(test.has_tested_a_gpu for test in tests):
        if any(test.gpus for test in tests):
            problem = "None of the GPUs on the PCI bus can be tested from here."
        # A scan that did not finish has a finding of its own, and does not show that the bus is empty.
        elif all(test.scan_seconds for test in tests):
            problem = NO_GPU
    return [Finding(None, "host", None, Outcome.FAILED, problem)] if problem else []


def _print_json(tests: Sequence["VendorSelftest"], findings: Sequence[Finding], *, passed: bool) -> None:
    scan_seconds = {
        test.vendor: [round(seconds, 4) for seconds in test.scan_seconds] for test in tests if test.gpus
    }
    document = {
        "passed": passed,
        "scanSeconds": scan_seconds,
        "checks": [asdict(finding) for finding in findings],
    }
    print(json.dumps(document, indent=2))


def _print_table(findings: Sequence[Finding], *, passed: bool) -> None:
    rows = [("RESULT", "VENDOR", "CHECK", "GPU", "DETAIL")]
    for finding in findings:
        result = finding.result.upper() if finding.result is Outcome.FAILED else finding.result
        rows.append((result, finding.vendor or "-", finding.check, finding.gpu or "-", finding.message))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, detail in rows:
        print(*map(str.ljust, cells, widths), printable(detail), sep="  ")
    counts = Counter(finding.result for finding in findings)
    totals = ", ".join(f"{outcome}: {counts[outcome]}" for outcome in Outcome if counts[outcome])
    print(f"\nThe selftest has {'passed' if passed else 'FAILED'} ({totals}).")

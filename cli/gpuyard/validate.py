"""`gpuyard validate`: the process in a validation pod, which tests the GPUs that its container was given."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from gpuyard.cli.options import option, parse_pairs
from gpuyard.domain.validation_stages import (
    INJECTION_STAGE,
    MissingDeviceNodes,
    StageResult,
    ValidationStage,
    overall_result,
    run_checks,
)
from gpuyard.vendors import registry


def validate(
    expected: Annotated[
        list[str] | None,
        option(
            "--expect",
            "Fail unless the container has this many GPUs of that vendor. By default, test whatever it has.",
            metavar="VENDOR=COUNT",
        ),
    ] = None,
    linked: Annotated[
        list[str] | None,
        option("--linked", "Check that these GPUs can reach each other's memory.", metavar="PCI_ADDRESS,..."),
    ] = None,
    report: Annotated[
        Path | None, option("--report", "Also write the results to this file, as JSON.", metavar="FILE")
    ] = None,
    dev: Annotated[Path, option("--dev", "Look for the device nodes in this folder.", metavar="DIR")] = Path(
        "/dev"
    ),
) -> None:
    """Test the GPUs that this container has. The exit code is 0 only if they pass."""
    counts = _parse_expected_counts(expected)
    link_groups = [group.split(",") for group in linked or ()]
    stages: list[ValidationStage] = []
    for vendor in counts or registry.VENDORS:
        checks = registry.validation_checks(vendor, dev, counts.get(vendor, 1), link_groups)
        stages += run_checks(vendor, checks, if_present=not counts)
    if not stages:
        message = str(MissingDeviceNodes("the container has no GPU"))
        stages = [ValidationStage("any", INJECTION_STAGE, StageResult.FAILED, message)]
    print("\n".join(map(str, stages)))
    if report:
        report.write_text(json.dumps([asdict(stage) for stage in stages]))
    raise typer.Exit(0 if overall_result(stages) is StageResult.PASSED else 1)


def _parse_expected_counts(items: list[str] | None) -> dict[str, int]:
    counts = {}
    for vendor, count in parse_pairs(items, "--expect").items():
        if vendor not in registry.VENDORS or not count.isdecimal():
            raise typer.BadParameter(
                f"give a vendor and a number, such as {registry.VENDORS[0]}=8", param_hint="--expect"
            )
        counts[vendor] = int(count)
    return counts

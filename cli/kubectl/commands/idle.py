"""`kubectl gpu idle`: the GPUs that pods have but do not use, from the controller's history."""

import re
import time
from typing import Annotated

import typer

from gpuyard.api.history import IDLE_PATH
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table, counted, format_duration
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.times import parse_duration

app = group()

_COLUMNS: dict[str, Cell] = {
    "VERDICT": "verdict",
    "BUSY": lambda gpu: None if gpu["busy"] is None else f"{gpu['busy']:.0%}",
    "HELD": lambda gpu: format_duration(time.time() - parse_timestamp(gpu["since"])),
    "CLUSTER": "cluster",
    "NODE": "node",
    "SLOT": "slot",
    "SERIAL": "serial",
    "MODEL": "model",
    "PORTION": "portion",
    "POD": "pod",
    "WORKLOAD": "workload",
}
_WIDE_ONLY = ("CLUSTER", "SERIAL", "MODEL", "PORTION")


@command(app, queries_controller=True, api_timeout=600)
async def idle(
    session: Session,
    duration: Annotated[
        str, typer.Option("--for", help="Look back this far from now, such as 12h or 7d.", metavar="DURATION")
    ] = "12h",
    below: Annotated[
        str,
        typer.Option(help="Count a GPU as idle if its mean utilization is below this.", metavar="PERCENT"),
    ] = "5%",
) -> CommandResult:
    """List the GPUs that a pod has had for a whole period and has hardly used."""
    query = {"below": _parse_percentage(below), "for": parse_duration(duration, "--for")}
    return render_idle(await session.query_controller(IDLE_PATH, **query), session.namespace_filter())


def render_idle(answer: Entry, namespace: str | None) -> CommandResult:
    gpus = [gpu for gpu in answer["gpus"] if namespace in (None, gpu["pod"].partition("/")[0])]
    unknown = sum(gpu["verdict"] == "unknown" for gpu in gpus)
    summary = f"Idle since {answer['since']}: {counted(len(gpus) - unknown, 'allocated GPU')}."
    if unknown:
        summary += f" For {unknown:,} more, there are too few utilization readings to tell."
    table = Table(gpus, _COLUMNS, wide_only=_WIDE_ONLY)
    return CommandResult({**answer, "gpus": gpus}, [summary, table])


def _parse_percentage(text: str) -> float:
    """Return the percentage as a fraction."""
    match = re.fullmatch(r"([0-9]{1,3}(\.[0-9]{1,6})?) ?%?", text.strip())
    if not (match and 0 < float(match[1]) <= 100):
        raise typer.BadParameter(
            f"{text!r:.40} is not a percentage above 0 and up to 100, such as 5%", param_hint="--below"
        )
    return float(match[1]) / 100

"""`kubectl gpu top`: the GPUs' current readings, which the controller collects from the agents."""

import asyncio
import gc
import sys
from collections.abc import Awaitable, Callable, Sequence
from enum import StrEnum
from functools import partial
from itertools import islice
from typing import Annotated, NoReturn

import typer

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.cluster import node_statuses
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.output import (
    Cell,
    CommandResult,
    Entry,
    Output,
    RedText,
    Table,
    counted,
    join_names,
)
from gpuyard.cli.kubectl.shared.render import text_lines
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.options import parse_node_name

app = group()


class SortOrder(StrEnum):
    BUSY = "busy"
    MEMORY = "memory"
    TEMPERATURE = "temperature"
    POWER = "power"
    NODE = "node"


_READING_BY_ORDER = {
    SortOrder.BUSY: "busy",
    SortOrder.MEMORY: "memoryUsedBytes",
    SortOrder.TEMPERATURE: "celsius",
    SortOrder.POWER: "watts",
}
# More names than this might not fit into the request's URL, so all nodes are queried and filtered here.
_MAX_NODES_IN_QUERY = 25


def _reading(key: str, template: str, unit: float = 1) -> Cell:
    return lambda gpu: None if gpu[key] is None else template.format(gpu[key] / unit)


def _warnings_cell(gpu: Entry) -> str:
    return f"warning: {', '.join(gpu['warnings'])}" if gpu.get("warnings") else ""


_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "SLOT": "slot",
    "MODEL": "model",
    "BUSY": _reading("busy", "{:.0%}"),
    "MEMORY": _reading("memoryUsedBytes", "{:.1f}Gi", 2**30),
    "OF": _reading("memoryBytes", "{:.0f}Gi", 2**30),
    "TEMP": _reading("celsius", "{:.0f}C"),
    "POWER": _reading("watts", "{:.0f}W"),
    "PODS": lambda gpu: ", ".join(gpu["pods"]),
    # An earlier release's controller leaves out these fields.
    "HEALTH": lambda gpu: RedText(", ".join(gpu["faults"])) if gpu.get("faults") else _warnings_cell(gpu),
    "AFFECTED": lambda gpu: ", ".join(gpu.get("affectedPods", ())),
}


@command(app, queries_controller=True)
async def top(
    session: Session,
    nodes: Annotated[
        list[str] | None, typer.Argument(metavar="[NODE]...", help="Show only the GPUs of these nodes.")
    ] = None,
    selector: Selector = None,
    sort_by: Annotated[
        SortOrder,
        typer.Option(
            help="Sort by this reading, highest first, or by node.",
            metavar="|".join(SortOrder),
            case_sensitive=False,
        ),
    ] = SortOrder.BUSY,
    interval: Annotated[
        float, typer.Option(help="Refresh the view this often.", metavar="SECONDS", min=0.1, max=3600)
    ] = 5,
    once: Annotated[
        bool, typer.Option("--once", help="Print the table once and exit, even on a terminal.")
    ] = False,
) -> CommandResult:
    """Show each GPU's utilization, memory, temperature, power and pods, and the pods that a fault affects.

    On a terminal, the view refreshes until you interrupt it. In a pipe, it is printed once.
    """
    node_names = {parse_node_name(name) for name in nodes or ()}
    if selector:
        node_names.update(await node_statuses(await session.client(), selector))
        if not node_names:
            raise GpuyardError(f"no node matches the selector {selector}")
    query = partial(_query_readings, session, node_names, sort_by)
    result = await query()
    if sys.stdout.isatty() and session.output.is_for_people and not once:
        await _refresh_forever(result, query, interval, wide=session.output is Output.WIDE)
    return result


async def _refresh_forever(
    result: CommandResult, query: Callable[[], Awaitable[CommandResult]], interval: float, *, wide: bool
) -> NoReturn:
    from rich.live import Live
    from rich.text import Text

    gc.enable()  # It is off for the sake of commands that end soon.
    with Live(screen=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as screen:
        while True:
            visible = islice(text_lines(result, wide=wide), screen.console.height)
            screen.update(Text.from_ansi("\n".join(visible)), refresh=True)
            await asyncio.sleep(interval)
            try:
                result = await query()
            except GpuyardError as error:  # A restart of the controller should not end the view.
                result = CommandResult({}, [f"waiting: {error}"])


async def _query_readings(session: Session, nodes: set[str], order: SortOrder) -> CommandResult:
    named = ",".join(nodes) if len(nodes) <= _MAX_NODES_IN_QUERY else None
    answer = await session.query_controller(history.READINGS_PATH, nodes=named)
    gpus = [gpu for gpu in answer["gpus"] if not nodes or gpu["node"] in nodes]
    silent_nodes = [name for name in answer["silent"] if not nodes or name in nodes]
    if nodes and not (gpus or silent_nodes):
        raise GpuyardError(f"the controller knows of no agent on {join_names(nodes)}")
    if namespace := session.namespace_filter():
        gpus = [gpu for gpu in gpus if any(pod.startswith(f"{namespace}/") for pod in gpu["pods"])]
    gpus.sort(key=lambda gpu: gpu["node"])
    if key := _READING_BY_ORDER.get(order):
        gpus.sort(key=lambda gpu: (gpu[key] is None, -(gpu[key] or 0)))
    parts: list[str | Table] = [summarize(gpus, silent_nodes), readings_table(gpus)]
    return CommandResult({"gpus": gpus, "silent": silent_nodes}, parts)


def readings_table(gpus: Sequence[Entry]) -> Table:
    """The columns about health take up room only while they have something to show."""
    wide_only = ["MODEL"]
    if not any(gpu.get("faults") or gpu.get("warnings") for gpu in gpus):
        wide_only.append("HEALTH")
    if not any(gpu.get("affectedPods") for gpu in gpus):
        wide_only.append("AFFECTED")
    return Table(gpus, _COLUMNS, wide_only=wide_only)


def summarize(gpus: Sequence[Entry], silent_nodes: Sequence[str]) -> str:
    in_use = sum(bool(gpu["pods"]) for gpu in gpus)
    clauses = [f"{counted(len(gpus), 'GPU')}, {in_use:,} in use"]
    utilizations = [gpu["busy"] for gpu in gpus if gpu["busy"] is not None]
    if utilizations:
        average = f"{sum(utilizations) / len(utilizations):.0%} busy on average"
        if unmeasured := len(gpus) - len(utilizations):
            average += f", not counting {counted(unmeasured, 'GPU')} with no utilization reading"
        clauses.append(average)
    # A full screen may not reach down to a faulty GPU's row, since such a GPU is rarely busy.
    if affected := {pod for gpu in gpus for pod in gpu.get("affectedPods", ())}:
        clauses.append(f"faults affect {join_names(affected)}")
    if silent_nodes:
        clauses.append(f"no answer from the agent on {join_names(silent_nodes)}")
    return "; ".join(clauses)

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
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Output, Table, counted, join_names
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
    """Show each GPU's utilization, memory, temperature, power and pods.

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
    table = Table(gpus, _COLUMNS, wide_only=("MODEL",))
    return CommandResult({"gpus": gpus, "silent": silent_nodes}, [summarize(gpus, silent_nodes), table])


def summarize(gpus: Sequence[Entry], silent_nodes: Sequence[str]) -> str:
    in_use = sum(bool(gpu["pods"]) for gpu in gpus)
    clauses = [f"{counted(len(gpus), 'GPU')}, {in_use:,} in use"]
    utilizations = [gpu["busy"] for gpu in gpus if gpu["busy"] is not None]
    if utilizations:
        average = f"{sum(utilizations) / len(utilizations):.0%} busy on average"
        if unmeasured := len(gpus) - len(utilizations):
            average += f", not counting {counted(unmeasured, 'GPU')} with no utilization reading"
        clauses.append(average)
    if silent_nodes:
        clauses.append(f"no answer from the agent on {join_names(silent_nodes)}")
    return "; ".join(clauses)

"""`kubectl gpu top`."""

import asyncio
import gc
import sys
from collections.abc import Callable

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared import cluster, render
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Output, Table, counted, some
from gpuyard.cli.kubectl.shared.session import Session

# As many as surely fit a request's first line.
_NAMED_NODES = 25
_KEYS = {"busy": "busy", "memory": "memoryUsedBytes", "temperature": "celsius", "power": "watts"}


def _number(key: str, form: str, unit: float = 1) -> Callable[[Entry], str | None]:
    return lambda gpu: None if gpu[key] is None else form.format(gpu[key] / unit)


_COLUMNS: dict[str, Cell] = {
    "NODE": "node",
    "SLOT": "slot",
    "+MODEL": "model",
    "BUSY": _number("busy", "{:.0%}"),
    "MEMORY": _number("memoryUsedBytes", "{:.1f}Gi", 2**30),
    "OF": _number("memoryBytes", "{:.0f}Gi", 2**30),
    "TEMP": _number("celsius", "{:.0f}C"),
    "POWER": _number("watts", "{:.0f}W"),
    "PODS": lambda gpu: ", ".join(gpu["pods"]),
}


async def top(
    session: Session, nodes: set[str], selector: str | None, order: str, pause: float | None
) -> CommandResult:
    """With a `pause`, and on a terminal, it goes on until it is interrupted."""
    if selector and not (nodes := nodes | set(await cluster.node_states(await session.client(), selector))):
        raise GpuyardError("no node is selected")
    answer = await _look(session, nodes, order)
    if not (pause and sys.stdout.isatty() and session.output.is_for_people):
        return answer
    from rich.live import Live
    from rich.text import Text

    gc.enable()
    with Live(screen=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as screen:
        while True:
            lines = render.lines(answer, wide=session.output is Output.WIDE)
            shown = [line for line, _ in zip(lines, range(screen.console.height), strict=False)]
            screen.update(Text.from_ansi("\n".join(shown)), refresh=True)
            await asyncio.sleep(pause)
            try:
                answer = await _look(session, nodes, order)
            except GpuyardError as error:  # A controller's restart should not end the watch.
                answer = CommandResult({}, [f"waiting: {error}"])


async def _look(session: Session, nodes: set[str], order: str) -> CommandResult:
    found = await session.ask(
        history.READINGS_PATH, nodes=",".join(nodes) if len(nodes) <= _NAMED_NODES else None
    )
    gpus = sorted(
        (own for own in found["gpus"] if own["node"] in (nodes or [own["node"]])), key=lambda g: g["node"]
    )
    silent = [name for name in found["silent"] if name in (nodes or [name])]
    if nodes and not (gpus or silent):
        raise GpuyardError(f"no agent is known on {some(nodes)}")
    if session.namespace and not session.everywhere:
        gpus = [own for own in gpus if any(pod.startswith(f"{session.namespace}/") for pod in own["pods"])]
    if key := _KEYS.get(order):
        gpus.sort(key=lambda own: 1 if own[key] is None else -own[key])
    busy = [own["busy"] for own in gpus if own["busy"] is not None]
    line = f"{counted(len(gpus), 'GPU')}, {sum(bool(own['pods']) for own in gpus):,} in use"
    line += f"; {sum(busy) / len(busy):.0%} busy over the {len(busy):,} that tell" if busy else ""
    line += f"; no answer from {some(silent)}" * bool(silent)
    return CommandResult({"gpus": gpus, "silent": silent}, [line, Table(gpus, _COLUMNS)])

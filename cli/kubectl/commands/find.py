"""`kubectl gpu find`: where a GPU is, according to the controller's history."""

from collections import Counter
from typing import Annotated

import typer

from gpuyard.api.history import FIND_PATH
from gpuyard.cli.kubectl.shared.command import GPU_HELP, command, group
from gpuyard.cli.kubectl.shared.history_tables import cluster_column_if_uniform
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table
from gpuyard.cli.kubectl.shared.session import Session

app = group()


@command(app, queries_controller=True)
async def find(
    session: Session, gpu: Annotated[str, typer.Argument(metavar="GPU", help=GPU_HELP)]
) -> CommandResult:
    """Show the node and PCI slot where a GPU is, or where it was last seen."""
    return render_locations(await session.query_controller(FIND_PATH, gpu=gpu))


def render_locations(answer: Entry) -> CommandResult:
    gpus = answer["gpus"]
    keys = ("serial", "uuid", "cluster", "node", "machine", "chassis", "slot", "model", "since")
    columns: dict[str, Cell] = {key.upper(): key for key in keys}
    columns["STATE"] = _state
    wide_only = {"MODEL", "SINCE"} | cluster_column_if_uniform(gpus)
    parts: list[str | Table] = [Table(gpus, columns, wide_only=wide_only)]
    gpus_per_serial = Counter(gpu["serial"] for gpu in gpus if "serial" in gpu)
    for serial, count in sorted(gpus_per_serial.items()):
        if count > 1:
            parts += ["", f"The board {serial} carries {count} GPUs, which are replaced together."]
    return CommandResult(answer, parts)


def _state(gpu: Entry) -> str:
    if not gpu["present"]:
        return f"last seen {gpu['lastSeen']}"
    return f"present, {gpu['fault']}" if gpu["fault"] else "present"

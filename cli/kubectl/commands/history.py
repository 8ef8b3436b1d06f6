"""`kubectl gpu history`: the timeline of a GPU, a chassis or a pod."""

from typing import Annotated

import typer

from gpuyard.api.history import TIMELINE_PATH
from gpuyard.cli.kubectl.shared.command import GPU_HELP, command, group
from gpuyard.cli.kubectl.shared.history_tables import cluster_column_if_uniform, describe_entry
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.times import TIME_HELP, parse_time

app = group()

_COLUMNS: dict[str, Cell] = {
    "START": "start",
    "END": lambda entry: entry["end"] or "now",
    "KIND": "kind",
    "CLUSTER": "cluster",
    "NODE": "node",
    "SLOT": "slot",
    "SERIAL": "serial",
    "UUID": "uuid",
    "PODUID": "podUID",
    "DEVICE": "device",
    "WHAT": describe_entry,
}


@command(app, queries_controller=True)
async def history(
    session: Session,
    gpu: Annotated[str | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)] = None,
    chassis: Annotated[
        str | None, typer.Option(help="Show all GPUs of the chassis with this serial.", metavar="NUMBER")
    ] = None,
    pod: Annotated[
        str | None, typer.Option(help="Show the GPUs that this pod used.", metavar="[NAMESPACE/]NAME")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help=f"Leave out what ended before this time. {TIME_HELP}", metavar="WHEN")
    ] = None,
) -> CommandResult:
    """Show where a GPU has been, which pods used it, and its faults, cordons and replacements.

    The timeline also shows the gaps during which nothing was recorded.
    """
    if sum(map(bool, (gpu, chassis, pod))) != 1:
        raise typer.BadParameter("give one of GPU, --chassis and --pod")
    if pod and "/" not in pod:
        pod = f"{session.effective_namespace()}/{pod}"
    start = parse_time(since, "--since") if since else None
    answer = await session.query_controller(TIMELINE_PATH, gpu=gpu, chassis=chassis, pod=pod, since=start)
    return render_timeline(answer)


def render_timeline(answer: Entry) -> CommandResult:
    entries = answer["entries"]
    wide_only = {"UUID", "PODUID", "DEVICE"} | cluster_column_if_uniform(entries)
    parts: list[str | Table] = [Table(entries, _COLUMNS, wide_only=wide_only)]
    if not entries:
        parts.append("Nothing is recorded for that time.")
    if answer["truncated"]:
        parts += ["", f"These are the last {len(entries)} entries; there are earlier ones."]
    return CommandResult(answer, parts)

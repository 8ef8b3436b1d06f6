"""`find`, `history`, `report`, `usage` and `idle`, which the controller answers."""

import re
import time
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.api import history as api
from gpuyard.cli.kubectl import accounts, records
from gpuyard.cli.kubectl.shared import times
from gpuyard.cli.kubectl.shared.command import GPU_HELP, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult, Output

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.shared.session import Session

app = group()

When = Annotated[str | None, typer.Option(help="Such as 30d, 1h30m or 2026-11-01.", metavar="WHEN")]
AnyGpu = Annotated[str | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)]


@command(app, asks=True)
async def find(
    session: "Session", gpu: Annotated[str, typer.Argument(metavar="GPU", help=GPU_HELP)]
) -> CommandResult:
    """Where a GPU is, or was last seen."""
    return records.places(await session.ask(api.FIND_PATH, gpu=gpu))


@command(app, asks=True)
async def history(
    session: "Session",
    gpu: AnyGpu = None,
    chassis: Annotated[str | None, typer.Option(help="All the GPUs of a chassis.", metavar="NUMBER")] = None,
    pod: Annotated[
        str | None, typer.Option(help="The GPUs that a pod had.", metavar="[NAMESPACE/]NAME")
    ] = None,
    since: When = None,
) -> CommandResult:
    """Where a GPU has been, and who had it. With its faults and replacements, and the gaps in that record."""
    if sum(map(bool, (gpu, chassis, pod))) != 1:
        raise typer.BadParameter("give one of GPU, --chassis and --pod")
    pod = pod and (pod if "/" in pod else f"{session.effective_namespace()}/{pod}")
    start = times.parse_time(since, "--since") if since else None
    return records.timeline(
        await session.ask(api.TIMELINE_PATH, gpu=gpu, chassis=chassis, pod=pod, since=start)
    )


@command(app, asks=True, output=Output.JSON)
async def report(
    session: "Session",
    gpu: AnyGpu = None,
    serial: Annotated[str | None, typer.Option(help="The same.", metavar="SERIAL")] = None,
) -> CommandResult:
    """A card's record for its maker. It has faults, error counts and firmware, and no tenant's name."""
    if bool(gpu) == bool(serial):
        raise typer.BadParameter("give one of GPU and --serial")
    return records.report(await session.ask(api.REPORT_PATH, gpu=gpu or serial))


@command(app, asks=True, api_timeout=600)
async def usage(
    session: "Session",
    month: Annotated[str | None, typer.Option(help="In UTC. Unset is this one.", metavar="YYYY-MM")] = None,
    since: When = None,
    until: When = None,
    by: Annotated[str, typer.Option(help=f"Any of {', '.join(api.GROUPS)}.", metavar="LIST")] = "namespace",
) -> CommandResult:
    """Allocated and busy GPU-hours. With those that were free, out of service or unknown."""
    if month and (since or until):
        raise typer.BadParameter("--month goes with neither --since nor --until")
    start, end = times.parse_month(month)
    start, end = (
        times.parse_time(since, "--since") if since else start,
        times.parse_time(until, "--until") if until else end,
    )
    if start >= min(end, time.time()):
        raise typer.BadParameter("that time has not begun, or ends before it begins")
    keys, namespace = by.lower().replace(",", " ").split(), _namespace(session)
    if unknown := [key for key in keys if key not in api.GROUPS]:
        raise typer.BadParameter(f"{unknown[0]!r:.40} is none of {', '.join(api.GROUPS)}", param_hint="--by")
    # Names of pods and workloads mean nothing outside their namespace.
    keys = list(dict.fromkeys(["namespace"] * bool(namespace or {"pod", "workload"} & {*keys}) + keys))
    return accounts.usage(
        await session.ask(api.USAGE_PATH, since=start, until=end, by=",".join(keys)), keys, namespace
    )


@command(app, asks=True, api_timeout=600)
async def idle(
    session: "Session",
    for_: Annotated[str, typer.Option("--for", help="Up to now.", metavar="DURATION")] = "12h",
    below: Annotated[str, typer.Option(help="Mean utilisation.", metavar="PERCENT")] = "5%",
) -> CommandResult:
    """The GPUs that pods have, and leave idle."""
    match = re.fullmatch(r"([0-9]{1,3}(\.[0-9]{1,6})?) ?%?", below.strip())
    if not (match and 0 < float(match[1]) <= 100):
        raise typer.BadParameter(f"{below!r:.40} is not like 5%", param_hint="--below")
    query = {"for": times.parse_duration(for_, "--for"), "below": float(match[1]) / 100}
    return accounts.idle(await session.ask(api.IDLE_PATH, **query), _namespace(session))


def _namespace(session: "Session") -> str | None:
    """These are about the fleet, so the context's does not narrow them."""
    return None if session.everywhere else session.namespace

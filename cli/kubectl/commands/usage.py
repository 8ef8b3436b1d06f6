"""`kubectl gpu usage`: GPU-hours for chargeback, from the controller's history."""

import time
from collections.abc import Sequence
from typing import Annotated

import typer

from gpuyard.api.history import GROUPS, USAGE_PATH
from gpuyard.api.timestamps import timestamp
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, Entry, Table
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.times import TIME_HELP, parse_month, parse_time

app = group()


@command(app, queries_controller=True, api_timeout=600)
async def usage(
    session: Session,
    month: Annotated[
        str | None,
        typer.Option(help="Report this month, in UTC. The default is the current month.", metavar="YYYY-MM"),
    ] = None,
    since: Annotated[
        str | None, typer.Option(help=f"Start the report at this time. {TIME_HELP}", metavar="WHEN")
    ] = None,
    until: Annotated[
        str | None, typer.Option(help="End the report at this time, written as for --since.", metavar="WHEN")
    ] = None,
    by: Annotated[
        str, typer.Option(help=f"Group the hours by any of {', '.join(GROUPS)}.", metavar="KEY,...")
    ] = "namespace",
) -> CommandResult:
    """Report the GPU-hours that were allocated to pods, and how many of those were busy.

    The report also has the hours that were free, out of service or unknown, so it adds up to the whole fleet.
    """
    start, end = _parse_period(month, since, until)
    namespace = session.namespace_filter()
    keys = _parse_group_keys(by)
    # The name of a pod or a workload means nothing outside its namespace.
    if namespace or "pod" in keys or "workload" in keys:
        keys.insert(0, "namespace")
    keys = list(dict.fromkeys(keys))
    answer = await session.query_controller(USAGE_PATH, since=start, until=end, by=",".join(keys))
    return render_usage(answer, keys, namespace)


def render_usage(answer: Entry, keys: Sequence[str], namespace: str | None) -> CommandResult:
    """`namespace` narrows only the rows. The totals remain those of the whole fleet."""
    rows = [row for row in answer["rows"] if namespace in (None, row.get("namespace"))]
    columns: dict[str, Cell] = {
        "STATE": "state",
        **{key.upper(): key for key in keys},
        "HOURS": "hours",
        "BUSY HOURS": _busy_hours,
        "UNMEASURED HOURS": "unmeasuredHours",
    }
    hours = dict(answer["hours"])
    total = hours.pop("fleet")
    breakdown = ", ".join(f"{amount:,.2f} {state.replace('-', ' ')}" for state, amount in hours.items())
    summary = f"{answer['since']} to {answer['until']}: {total:,.2f} GPU-hours; {breakdown}"
    return CommandResult({**answer, "rows": rows}, [summary, Table(rows, columns)])


def _busy_hours(row: Entry) -> object:
    """Only allocated hours have the key. Its value is None if utilization was never measured."""
    if "busyHours" in row and row["busyHours"] is None:
        return "unknown"
    return row.get("busyHours")


def _parse_period(month: str | None, since: str | None, until: str | None) -> tuple[float, float]:
    if month and (since or until):
        raise typer.BadParameter("--month cannot be combined with --since or --until")
    start, end = parse_month(month)
    if since:
        start = parse_time(since, "--since")
    if until:
        end = parse_time(until, "--until")
    if start >= time.time():
        raise typer.BadParameter("the period starts in the future; give an earlier --month or --since")
    if start >= end:
        message = "--until must be later than --since"
        if not since:
            message += f", which defaults to the start of this month, {timestamp(start)}"
        raise typer.BadParameter(message)
    return start, end


def _parse_group_keys(text: str) -> list[str]:
    keys = text.lower().replace(",", " ").split()
    for key in keys:
        if key not in GROUPS:
            raise typer.BadParameter(f"{key!r:.40} is not one of {', '.join(GROUPS)}", param_hint="--by")
    return keys

"""`partition plan`."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.kubectl.shared.command import command, group
from gpuyard.cli.kubectl.shared.output import CommandResult

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.shared.session import Session

app = group()
app.add_typer(partition := group("MIG instances and virtual functions."), name="partition")


@command(partition)
async def plan(
    session: "Session",
    node: Annotated[str, typer.Argument(metavar="NODE", callback=options.parse_node_name)],
    gpus: Annotated[
        str | None,
        typer.Option(help="By index among their vendor's, as 0,4-7. Unset is all.", metavar="LIST"),
    ] = None,
    layout: Annotated[
        str | None, typer.Option(help="MIG profiles with counts, as 3g.40gb=1,1g.10gb=4.", metavar="LIST")
    ] = None,
    functions: Annotated[int | None, typer.Option("--virtual-functions", help="Of each card.", min=1)] = None,
    whole: Annotated[bool, typer.Option("--whole", help="No partition at all.")] = False,
) -> CommandResult:
    """What a layout would keep, create and destroy, and what blocks it. It changes nothing."""
    if sum((layout is not None, functions is not None, whole)) != 1:
        raise typer.BadParameter("give one of --layout, --virtual-functions and --whole")
    from gpuyard.cli.kubectl import plans
    from gpuyard.domain.partitions.layouts import MIG, SRIOV, DesiredLayout

    technology = MIG if layout is not None else SRIOV if functions else None
    shape = DesiredLayout("", 0, technology, _counts(layout or ""), functions or 0)
    indexes = None if gpus is None else _indexes(gpus)
    return await plans.make(await session.client(), node, indexes, shape)


def _counts(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for item in text.lower().replace(",", " ").split():
        if not (match := re.fullmatch("([^=]+)=([0-9]{1,2})", item)):
            raise typer.BadParameter(f"{item!r:.40} is not like 1g.10gb=4", param_hint="--layout")
        counts[match[1]] = counts.get(match[1], 0) + int(match[2])
    return counts


def _indexes(text: str) -> list[int]:
    found: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,3})(?:-([0-9]{1,3}))?\s*", item)
        if not (match and (some := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise typer.BadParameter(f"{item!r:.40} is not like 3 or 4-7", param_hint="--gpus")
        found += some
    return found

"""The flags by which `cordon`, `drain`, `uncordon` and `clear-faults` name a GPU, and its lookup."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.command import GPU_HELP, DryRun
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, fetch_gpus, list_gpu_rows
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.waiting import wait_until_unblocked
from gpuyard.cli.options import parse_node_name
from gpuyard.domain.cordon import Cordon, CordonTarget
from gpuyard.domain.pci import pci_address
from gpuyard.kube.kinds import GPU_CORDON

_MAX_REASON_LENGTH = 256

Timeout = Annotated[
    float,
    typer.Option(
        help="Wait this long for the change to take effect. With 0, do not wait.", metavar="SECONDS", min=0
    ),
]


def _parse_reason(text: str | None) -> str | None:
    if text is None:
        return None
    if not 0 < len(text.strip()) <= _MAX_REASON_LENGTH:
        raise typer.BadParameter(f"the reason must have 1 to {_MAX_REASON_LENGTH} characters")
    return text.strip()


@dataclass(frozen=True)
class GpuFlags:
    """All four commands take all of these flags, so that one command line can be edited into the next."""

    gpu: Annotated[list[str] | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)] = None
    serial: Annotated[
        str | None,
        typer.Option(
            "--serial",
            help="Name the GPU by its full serial, even if no node has it now.",
            metavar="SERIAL",
        ),
    ] = None
    uuid: Annotated[
        str | None,
        typer.Option(
            "--uuid", help="Name the GPU by its full UUID, even if no node has it now.", metavar="UUID"
        ),
    ] = None
    node: Annotated[
        str | None, typer.Option("--node", help="Name the node whose --slot is meant.", metavar="NODE")
    ] = None
    slot: Annotated[
        str | None,
        typer.Option(help="Act on whichever GPU is in this PCI slot of --node.", metavar="PCI_ADDRESS"),
    ] = None
    reason: Annotated[
        str | None,
        typer.Option(
            help="Record why the GPU is cordoned. A new cordon needs a reason; uncordon and clear-faults "
            "ignore it.",
            metavar="TEXT",
            callback=_parse_reason,
        ),
    ] = None
    dry_run: DryRun = False


@dataclass(frozen=True)
class ResolvedTarget:
    target: CordonTarget
    gpus: list[PhysicalGpu]
    """The GPUs that the target names now. One serial can name the two GPUs of a board."""
    all_cordons: list[Cordon]


async def resolve_target(session: Session, flags: GpuFlags) -> ResolvedTarget:
    named = _parse_target(flags)
    client = await session.client()
    rows = await list_gpu_rows(client)
    cordons = [Cordon.from_object(item) for item in await list_required(client, GPU_CORDON)]
    if isinstance(named, CordonTarget):
        target = named
    else:
        known = [target for row in rows for target in row.cordon_targets]
        target = _look_up(named, known + [cordon.target for cordon in cordons])
    gpus = await fetch_gpus(client, [row for row in rows if target in row.cordon_targets])
    return ResolvedTarget(target, gpus, cordons)


async def wait_for_effect(
    session: Session, find_blocker: Callable[[], Awaitable[str | None]], seconds: float
) -> None:
    if blocker := await wait_until_unblocked(find_blocker, seconds, session.report_waiting):
        raise GpuyardError(f"gave up waiting after {seconds:g} s: {blocker}. The request stays in effect")


def gpu_list_result(key: str, entries: list[Json], *, dry_run: bool, **extra: str) -> CommandResult:
    """Build a result for programs only, because people have already been told about each step."""
    names = ["node", "slot", "serial", "uuid"]
    if entries:
        names += entries[0]
    table = Table(entries, {name: name for name in names}, shown=False)
    return CommandResult({**extra, key: entries, "dryRun": dry_run}, [table])


def _parse_target(flags: GpuFlags) -> CordonTarget | str:
    """Return the target that the flags spell out, or the argument that still has to be looked up."""
    words = flags.gpu or []
    if len(words) == 2 and words[0].lower() == "gpu":  # kubectl's habit gives `drain gpu SERIAL`.
        words = words[1:]
    given: list[CordonTarget | str] = [*words]
    given += filter(None, (CordonTarget.by_serial(flags.serial), CordonTarget.by_uuid(flags.uuid)))
    if flags.node or flags.slot:
        address = pci_address(flags.slot) if flags.slot else None
        if not (flags.node and address):
            raise typer.BadParameter("give --node together with a --slot such as 0000:3b:00.0")
        given.append(CordonTarget.by_slot(parse_node_name(flags.node), address))
    if len(given) != 1:
        raise typer.BadParameter("give one of GPU, --serial, --uuid, and --node with --slot")
    return given[0]


def _look_up(name: str, known: Sequence[CordonTarget]) -> CordonTarget:
    """`name` is a serial or a UUID, a unique prefix of either, or `NODE/PCI_ADDRESS`."""
    term = name.strip().lower()
    node, _, slot = term.rpartition("/")
    address = pci_address(slot) if node else None
    if address:
        matches = {CordonTarget("slot", f"{node}/{address}")}.intersection(known)
    else:
        prefixes = {"serial": term, "uuid": term.removeprefix("gpu-")}
        matches = {
            target
            for target in known
            if prefixes.get(target.kind) and target.value.startswith(prefixes[target.kind])
        }
        exact = {target for target in matches if target.value == prefixes[target.kind]}
        matches = exact or matches
    if len(matches) > 1:
        raise GpuyardError(
            f"{name} matches more than one GPU: {join_names(target.value for target in matches)}"
        )
    if not matches:
        raise GpuyardError(f"no node has the GPU {name}; to name one that is absent, use --serial or --uuid")
    return matches.pop()

"""`cordon`, `drain`, `uncordon` and `clear-faults`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.kubectl.shared.command import GPU_HELP, DryRun, command, group
from gpuyard.cli.kubectl.shared.output import CommandResult
from gpuyard.domain.cordon import CordonTarget
from gpuyard.domain.pci import pci_address

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.shared.cordons import Order
    from gpuyard.cli.kubectl.shared.session import Session

app = group()


def _reason(text: str | None) -> str | None:
    if text is not None and not 0 < len(text.strip()) <= 256:
        raise typer.BadParameter("give 1 to 256 characters")
    return text and text.strip()


Words = Annotated[list[str] | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)]
Serial = Annotated[str | None, typer.Option(help="In full. The card need not be present.", metavar="SERIAL")]
Uuid = Annotated[str | None, typer.Option("--uuid", help="The same.", metavar="TEXT")]
NodeName = Annotated[str | None, typer.Option("--node", help="With --slot.", metavar="NAME")]
Slot = Annotated[str | None, typer.Option(help="Whichever card is there.", metavar="PCI_ADDRESS")]
Reason = Annotated[str | None, typer.Option(help="Why. A new cordon needs one.", callback=_reason)]
Timeout = Annotated[float, typer.Option(help="How long to wait; 0 for not at all.", metavar="SECONDS", min=0)]
Force = Annotated[bool, typer.Option("--force", help="Also evict pods that no controller would replace.")]
DeleteEmptyDir = Annotated[
    bool, typer.Option("--delete-emptydir-data", help="Also evict pods that have an emptyDir on disk.")
]


def _add(
    name: str, help: str, wait: float, act: Callable[["Order", str | None], Awaitable[CommandResult]]
) -> None:
    """They all take the same flags, so that one line can be edited into the next."""

    async def body(
        session: "Session",
        words: Words = None,
        serial: Serial = None,
        uuid: Uuid = None,
        node: NodeName = None,
        slot: Slot = None,
        reason: Reason = None,
        dry_run: DryRun = False,
        timeout: Timeout = wait,
    ) -> CommandResult:
        from gpuyard.cli.kubectl.shared.cordons import Order

        subject = _subject(words or [], serial, uuid, node, slot)
        return await act(Order(await session.client(), subject, dry_run, timeout, session), reason)

    body.__doc__ = help
    command(app, name)(body)


_add("cordon", "Give a GPU to no new pod.", 30, lambda order, reason: order.cordon(reason))


@command(app, asks=True)
async def drain(
    session: "Session",
    words: Words = None,
    serial: Serial = None,
    uuid: Uuid = None,
    node: NodeName = None,
    slot: Slot = None,
    reason: Reason = None,
    force: Force = False,
    delete_empty_dir: DeleteEmptyDir = False,
    dry_run: DryRun = False,
    timeout: Timeout = 600,
) -> CommandResult:
    """Cordon a GPU and evict its pods."""
    from gpuyard.cli.kubectl.shared.cordons import Order

    subject = _subject(words or [], serial, uuid, node, slot)
    order = Order(await session.client(), subject, dry_run, timeout, session)
    return await order.cordon(reason, drain=True, force=force, delete_empty_dir=delete_empty_dir)


_add("uncordon", "Delete a GPU's cordons.", 0, lambda order, _: order.uncordon())
_add("clear-faults", "Declare a GPU healthy again.", 30, lambda order, _: order.clear_faults())


def _subject(
    words: list[str], serial: str | None, uuid: str | None, node: str | None, slot: str | None
) -> CordonTarget | str:
    given: list[CordonTarget | str] = [
        *(words[1:] if len(words) == 2 and words[0].lower() == "gpu" else words)
    ]
    given += [target for target in (CordonTarget.by_serial(serial), CordonTarget.by_uuid(uuid)) if target]
    if node or slot:
        if not (node and slot and (address := pci_address(slot))):
            raise typer.BadParameter("--node goes with a --slot such as 0000:3b:00.0")
        given.append(CordonTarget.by_slot(options.parse_node_name(node), address))
    if len(given) != 1:
        raise typer.BadParameter("give one of GPU, --serial, --uuid, and --node with --slot")
    return given[0]

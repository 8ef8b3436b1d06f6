"""`kubectl gpu cordon`, `drain`, `uncordon` and `clear-faults`."""

import json
import sys
from collections.abc import Awaitable, Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuyard.api.cordon.names import Target
from gpuyard.api.gpu import pci_address
from gpuyard.api.text import printable
from gpuyard.cli import options
from gpuyard.cli.kubectl.history import GPU_HELP, Context

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.cordons import Order


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def _reason(text: str | None) -> str | None:
    if text is not None and not 0 < len(text.strip()) <= 256:
        raise typer.BadParameter("give 1 to 256 characters")
    return text and text.strip()


Words = Annotated[list[str] | None, typer.Argument(metavar="[GPU]", help=GPU_HELP)]
Serial = Annotated[str | None, typer.Option(help="In full. The card need not be present.", metavar="TEXT")]
Uuid = Annotated[str | None, typer.Option("--uuid", help="The same.", metavar="TEXT")]
NodeName = Annotated[str | None, typer.Option("--node", help="With --slot.", metavar="NAME")]
Slot = Annotated[str | None, typer.Option(help="Whichever card is there.", metavar="PCI_ADDRESS")]
Reason = Annotated[str | None, typer.Option(help="Why. A new cordon needs one.", callback=_reason)]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]
Timeout = Annotated[float, typer.Option(help="How long to wait; 0 for not at all.", metavar="SECONDS", min=0)]
Format = Annotated[Output, typer.Option("--output", "-o", help="What to print.", case_sensitive=False)]


def _command(
    help: str, wait: float, act: Callable[["Order", str | None], Awaitable[dict[str, Any]]]
) -> Callable[..., None]:
    """They all take the same flags, so that one line can be edited into the next."""

    def command(
        words: Words = None,
        serial: Serial = None,
        uuid: Uuid = None,
        node: NodeName = None,
        slot: Slot = None,
        reason: Reason = None,
        dry_run: DryRun = False,
        timeout: Timeout = wait,
        output: Format = Output.TEXT,
        kubeconfig: options.Kubeconfig = None,
        context: Context = None,
        api_timeout: options.ApiTimeout = 30,
    ) -> None:
        subject = _subject(words or [], serial, uuid, node, slot)

        import asyncio

        from gpuyard.cli.kubectl.cordons import Order
        from gpuyard.cli.kubectl.fleet import Access

        def say(text: str) -> None:
            aside = output is Output.JSON or text.startswith(("warning:", "waiting:"))
            print(printable(text), file=sys.stderr if aside else sys.stdout, flush=True)

        async def run() -> dict[str, Any]:
            async with Access(kubeconfig, context, api_timeout).client() as client:
                return await act(Order(client, subject, dry_run, timeout, say), reason)

        result = asyncio.run(run())
        if output is Output.JSON:
            print(json.dumps(result, indent=2))

    command.__doc__ = help
    return command


COMMANDS = {
    "cordon": _command(
        "Give a GPU to no new pod.", 30, lambda order, reason: order.cordon(reason, drain=False)
    ),
    "drain": _command(
        "Cordon a GPU and evict its pods.", 600, lambda order, reason: order.cordon(reason, drain=True)
    ),
    "uncordon": _command("Delete a GPU's cordons.", 0, lambda order, _: order.uncordon()),
    "clear-faults": _command("Declare a GPU healthy again.", 30, lambda order, _: order.clear_faults()),
}


def _subject(
    words: list[str], serial: str | None, uuid: str | None, node: str | None, slot: str | None
) -> Target | str:
    given: list[Target | str] = [*(words[1:] if len(words) == 2 and words[0].lower() == "gpu" else words)]
    given += [target for target in (Target.by_serial(serial), Target.by_uuid(uuid)) if target]
    if node or slot:
        if not (node and slot and (address := pci_address(slot))):
            raise typer.BadParameter("--node goes with a --slot such as 0000:3b:00.0")
        given.append(Target.by_slot(options.node_name(node), address))
    if len(given) != 1:
        raise typer.BadParameter("give one of GPU, --serial, --uuid, and --node with --slot")
    return given[0]

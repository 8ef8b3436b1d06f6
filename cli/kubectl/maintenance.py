"""`kubectl gpu upgrade`, `smoke` and `recovery`."""

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuyard.api.text import printable
from gpuyard.cli import options
from gpuyard.cli.kubectl.history import Context
from gpuyard.cli.kubectl.service import DryRun, Format, Output

if TYPE_CHECKING:
    from gpuyard.cli.kubectl.answers import Answer
    from gpuyard.kube.client import Client

upgrade = typer.Typer(help="Driver upgrades, and all other maintenance.", no_args_is_help=True)
recovery = typer.Typer(help="Resets that wait for approval.", no_args_is_help=True)

Pool = Annotated[str | None, typer.Option(help="A GPUDriver. Unset is all.", metavar="NAME")]


def _answer(
    ask: Callable[["Client"], Awaitable["Answer"]],
    output: Output,
    kubeconfig: str | None,
    context: str | None,
    timeout: float,
) -> None:
    import asyncio

    from gpuyard.cli.kubectl.fleet import Access

    async def run() -> "Answer":
        async with Access(kubeconfig, context, timeout).client() as client:
            return await ask(client)

    answer = asyncio.run(run())
    print(
        json.dumps(answer.data, indent=2)
        if output is Output.JSON
        else "\n".join(map(printable, answer.lines))
    )
    raise typer.Exit(answer.bad)


@upgrade.command()
def plan(
    pool: Annotated[str, typer.Option(help="A GPUDriver.", metavar="NAME")],
    to: Annotated[str | None, typer.Option(help="Unset is the pool's own.", metavar="VERSION")] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Do not ask the registry for the images.")
    ] = False,
    output: Format = Output.TEXT,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """The nodes, pods and images that an upgrade would touch. It exits with 1 if an image is missing."""
    from gpuyard.cli.kubectl import upgrades

    _answer(
        lambda client: upgrades.plan(client, pool, to, offline=offline),
        output,
        kubeconfig,
        context,
        api_timeout,
    )


@upgrade.command()
def status(
    pool: Pool = None,
    output: Format = Output.TEXT,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """Each node's step and what blocks it. It exits with 1 if a node has failed."""
    from gpuyard.cli.kubectl import upgrades

    _answer(lambda client: upgrades.status(client, pool), output, kubeconfig, context, api_timeout)


def _switch(help: str, *, paused: bool) -> Callable[..., None]:
    def command(
        pool: Pool = None,
        dry_run: DryRun = False,
        output: Format = Output.TEXT,
        kubeconfig: options.Kubeconfig = None,
        context: Context = None,
        api_timeout: options.ApiTimeout = 30,
    ) -> None:
        from gpuyard.cli.kubectl import upgrades

        _answer(
            lambda c: upgrades.switch(c, pool, paused=paused, dry_run=dry_run),
            output,
            kubeconfig,
            context,
            api_timeout,
        )

    command.__doc__ = help
    return command


upgrade.command("pause")(_switch("Start on no further node. Those that are under way go on.", paused=True))
upgrade.command("resume")(_switch("Go on, and start the nodes over that have failed.", paused=False))


def smoke(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="[NODE]...")] = None,
    selector: Annotated[
        str | None, typer.Option("--selector", "-l", help="Nodes by label.", metavar="SELECTOR")
    ] = None,
    class_: Annotated[
        str | None,
        typer.Option("--class", help="Instead, one device of this class, as a tenant.", metavar="NAME"),
    ] = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="For --class.", metavar="NAME")
    ] = "default",
    image: Annotated[
        str | None, typer.Option(help="For --class. Unset is the agent's.", metavar="IMAGE")
    ] = None,
    timeout: Annotated[float, typer.Option(help="How long to wait.", metavar="SECONDS", min=1)] = 360,
    output: Format = Output.TEXT,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """Validate free GPUs from a pod. It exits with 0 only if they pass."""
    if sum(map(bool, (nodes, selector, class_))) != 1:
        raise typer.BadParameter("give nodes, or --selector, or --class")
    from gpuyard.cli.kubectl import smoking

    def ask(client: "Client") -> Awaitable["Answer"]:
        if class_:
            return smoking.of_class(client, class_, namespace, image, timeout)
        return smoking.of_nodes(client, nodes or [], selector, timeout)

    _answer(ask, output, kubeconfig, context, api_timeout)


@recovery.command("list")
def list_events(
    output: Format = Output.TEXT,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """The GPUs that need recovery, and how far that is."""
    from gpuyard.cli.kubectl import recoveries

    _answer(recoveries.events, output, kubeconfig, context, api_timeout)


@recovery.command()
def approve(
    event: Annotated[str, typer.Argument(metavar="EVENT", help="Its ID, or the start of just one.")],
    type_: Annotated[
        str | None, typer.Option("--type", help="In place of the suggested one.", metavar="TYPE")
    ] = None,
    comment: Annotated[str | None, typer.Option(help="Kept with the approval.", metavar="TEXT")] = None,
    dry_run: DryRun = False,
    output: Format = Output.TEXT,
    kubeconfig: options.Kubeconfig = None,
    context: Context = None,
    api_timeout: options.ApiTimeout = 30,
) -> None:
    """Allow one attempt. It cordons the node, and a reset evicts the pods of that vendor's GPUs there."""
    from gpuyard.cli.kubectl import recoveries

    more: dict[str, Any] = {"override": {"recoveryType": type_.lower()}} if type_ else {}
    more |= {"comment": comment} if comment else {}
    _answer(
        lambda client: recoveries.approve(client, event, more, dry_run=dry_run),
        output,
        kubeconfig,
        context,
        api_timeout,
    )

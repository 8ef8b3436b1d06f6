"""What every subcommand has: kubectl's flags, a session, an answer in any format, and its exit code."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from gpuyard.cli import options
from gpuyard.cli.kubectl.shared.output import CommandResult, Output
from gpuyard.cli.options import option

BAD_NEWS = 3
"""The command has worked, and what it has found is bad. 1 is a failure, and 2 a bad flag."""

Body = Callable[..., Awaitable[CommandResult]]

Selector = Annotated[str | None, typer.Option("--selector", "-l", help="Nodes by label.", metavar="SELECTOR")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]
GPU_HELP = "A serial or a UUID, the start of one, or NODE/PCI_ADDRESS."

_COMMON = {
    "output": Annotated[
        Output,
        typer.Option("--output", "-o", help="What to print.", metavar="|".join(Output), case_sensitive=False),
    ],
    "namespace": Annotated[
        str | None,
        typer.Option("--namespace", "-n", help="Of the pods, where any are meant.", metavar="NAME"),
    ],
    "everywhere": Annotated[bool, typer.Option("--all-namespaces", "-A", help="The pods of all of them.")],
    "kubeconfig": options.Kubeconfig,
    "context": Annotated[str | None, option("--context", "The kubeconfig's context.", metavar="NAME")],
    "api_timeout": options.ApiTimeout,
}
_FOR_THE_CONTROLLER = {
    "home": Annotated[
        str | None, option("--controller-namespace", "If not the one in the policy's status.", metavar="NAME")
    ],
    "local_port": Annotated[
        int | None,
        option("--local-port", "Ask a controller on this machine, at its --history-port.", min=1, max=65535),
    ],
}


def group(help: str | None = None) -> typer.Typer:
    """With plain help, which takes half the time."""
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def command(
    app: typer.Typer, name: str | None = None, *, asks: bool = False, **defaults: object
) -> Callable[[Body], Body]:
    """For a coroutine that takes a Session and its own flags. With `asks`, it talks to the controller."""
    shared = _COMMON | (_FOR_THE_CONTROLLER if asks else {})
    defaults = {"output": Output.TABLE, "everywhere": False, "api_timeout": 30} | defaults

    def add(body: Body) -> Body:
        def run(**given: Any) -> None:
            import asyncio
            import gc

            gc.disable()  # It would walk a fleet's objects again and again while they are being read.
            raise typer.Exit(asyncio.run(_run(body, {key: given.pop(key) for key in shared}, given)))

        more = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(key), annotation=form)
            for key, form in shared.items()
        ]
        parameters = [*list(inspect.signature(body).parameters.values())[1:], *more]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {own.name: own.annotation for own in parameters}
        app.command(name or body.__name__, help=body.__doc__)(run)
        return body

    return add


async def _run(body: Body, shared: dict[str, Any], own: dict[str, Any]) -> int:
    from gpuyard.cli.kubectl.shared.render import print_result
    from gpuyard.cli.kubectl.shared.session import Session

    async with Session(**shared) as session:
        answer = await body(session, **own)
    print_result(answer, session.output)
    return BAD_NEWS * answer.found_problem

"""Makes a coroutine a command, with kubectl's common flags, a session, output formats and an exit code."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

from gpuyard.cli import options
from gpuyard.cli.help import PlainCommand
from gpuyard.cli.kubectl.shared.output import CommandResult, Output
from gpuyard.cli.options import option

EXIT_FOUND_PROBLEM = 3
"""The command worked, and found something wrong. In contrast, 1 means that it failed, and 2 a bad flag."""

CommandFunction = Callable[..., Awaitable[CommandResult]]

GPU_HELP = "The GPU's serial or UUID, a unique prefix of either, or NODE/PCI_ADDRESS."
Selector = Annotated[
    str | None,
    typer.Option("--selector", "-l", help="Include only the nodes with these labels.", metavar="SELECTOR"),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")]

# The keys are fields of Session.
_COMMON_FLAGS = {
    "output": Annotated[
        Output,
        typer.Option(
            "--output",
            "-o",
            help="Print the result in this format.",
            metavar="|".join(Output),
            case_sensitive=False,
        ),
    ],
    "namespace": Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", help="Use this namespace, if the command deals with pods.", metavar="NAME"
        ),
    ],
    "all_namespaces": Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Include the pods of every namespace.")
    ],
    "kubeconfig": options.Kubeconfig,
    "context": Annotated[
        str | None, option("--context", "Use this context of the kubeconfig.", metavar="NAME")
    ],
    "api_timeout": options.ApiTimeout,
}
_CONTROLLER_FLAGS = {
    "controller_namespace": Annotated[
        str | None,
        option(
            "--controller-namespace",
            "Look for the controller in this namespace. The default comes from the ClusterPolicy's status.",
            metavar="NAME",
        ),
    ],
    "local_port": Annotated[
        int | None,
        option(
            "--local-port",
            "Query a controller that runs on this machine, at its --history-port.",
            metavar="PORT",
            min=1,
            max=65535,
        ),
    ],
}
_DEFAULTS = {"output": Output.TABLE, "all_namespaces": False, "api_timeout": 30}


def group(help: str | None = None) -> typer.Typer:
    """Return a Typer with plain help, which starts in half the time of rich's."""
    return typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def command(
    app: typer.Typer, name: str | None = None, *, queries_controller: bool = False, **defaults: object
) -> Callable[[CommandFunction], CommandFunction]:
    """Register a coroutine that takes a Session and then its flags. Its docstring becomes the help.

    A parameter whose type is a dataclass stands for one flag for each field, so that commands can share
    flags. `defaults` overrides the defaults of the common flags.
    """
    session_flags = _COMMON_FLAGS | _CONTROLLER_FLAGS if queries_controller else _COMMON_FLAGS
    defaults = _DEFAULTS | defaults

    def register(function: CommandFunction) -> CommandFunction:
        _session, *declared = inspect.signature(function).parameters.values()
        flag_sets: dict[str, Any] = {}
        parameters: list[inspect.Parameter] = []
        for parameter in declared:
            if is_dataclass(parameter.annotation):
                flag_sets[parameter.name] = parameter.annotation
                parameters += inspect.signature(flag_sets[parameter.name]).parameters.values()
            else:
                parameters.append(parameter)
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        parameters = [parameter.replace(kind=keyword_only) for parameter in parameters]
        for key, annotation in session_flags.items():
            parameters.append(
                inspect.Parameter(key, keyword_only, default=defaults.get(key), annotation=annotation)
            )

        def run(**values: Any) -> None:
            import asyncio

            session_values = {key: values.pop(key) for key in session_flags}
            for key, flag_set in flag_sets.items():
                values[key] = flag_set(
                    **{field: values.pop(field) for field in flag_set.__dataclass_fields__}
                )
            raise typer.Exit(asyncio.run(_run(function, session_values, values)))

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name or function.__name__, cls=PlainCommand, help=function.__doc__)(run)
        return function

    return register


async def _run(function: CommandFunction, session_values: dict[str, Any], values: dict[str, Any]) -> int:
    # `kubectl gpu --help` imports this module, and needs no Kubernetes client.
    from gpuyard.cli.kubectl.shared.render import print_result
    from gpuyard.cli.kubectl.shared.session import Session

    async with Session(**session_values) as session:
        result = await function(session, **values)
    print_result(result, session.output)
    return EXIT_FOUND_PROBLEM if result.found_problem else 0

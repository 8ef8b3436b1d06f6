"""The `gpuyard` command. Each subcommand imports what it needs when it runs, to keep start-up short."""

import sys
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard import (
    agent,
    controller,
    helm_hooks,
    history_backup,
    inventory,
    metrics_proxy,
    node,
    simulate,
)
from gpuyard.cli.gpuyard.discover import command as discover
from gpuyard.cli.gpuyard.selftest import command as selftest

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("gpuyard"))
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """One Kubernetes DRA driver and operator for NVIDIA and Intel GPUs."""


app.command()(agent.agent)
app.command()(controller.controller)
app.command()(helm_hooks.crds)
app.command()(helm_hooks.pre_upgrade)
app.command()(helm_hooks.teardown)
for command in (
    node.mps,
    node.runtime,
    node.validate,
    node.reset,
    node.verify,
    metrics_proxy.metrics_proxy,
    history_backup.history_backup,
):
    app.command(rich_help_panel="Run by the controller's pods")(command)
app.command()(discover.discover)
app.command()(selftest.selftest)
app.add_typer(inventory.app, name="inventory")
app.add_typer(simulate.app, name="simulate")


def main() -> None:
    try:
        app(prog_name="gpuyard")
    except (GpuyardError, OSError) as error:
        sys.exit(f"gpuyard: {error}")

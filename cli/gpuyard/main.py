"""The entry point of `gpuyard`.

Every command's module is imported for its flags. So each one imports its logic only when it runs, which keeps
the start short and the agent small.
"""

import sys
from typing import Annotated

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard import inventory, simulate
from gpuyard.cli.gpuyard.agent import agent
from gpuyard.cli.gpuyard.controller import controller
from gpuyard.cli.gpuyard.crds import crds
from gpuyard.cli.gpuyard.diagnose.command import diagnose
from gpuyard.cli.gpuyard.discover.command import discover
from gpuyard.cli.gpuyard.history_backup import history_backup
from gpuyard.cli.gpuyard.metrics_proxy import metrics_proxy
from gpuyard.cli.gpuyard.mps import mps
from gpuyard.cli.gpuyard.pre_upgrade import pre_upgrade
from gpuyard.cli.gpuyard.reboot import reboot
from gpuyard.cli.gpuyard.reset import reset
from gpuyard.cli.gpuyard.runtime import runtime
from gpuyard.cli.gpuyard.selftest.command import selftest
from gpuyard.cli.gpuyard.teardown import teardown
from gpuyard.cli.gpuyard.validate import validate
from gpuyard.cli.gpuyard.verify import verify
from gpuyard.cli.help import PlainCommand, PlainGroup

app = typer.Typer(cls=PlainGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("gpuyard"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    """Run gpuyard, one Kubernetes DRA driver and operator for NVIDIA and Intel GPUs."""


for command in (
    agent,
    controller,
    discover,
    diagnose,
    selftest,
    crds,
    pre_upgrade,
    teardown,
):
    app.command(cls=PlainCommand)(command)
for pod_command in (mps, runtime, validate, reset, reboot, verify, metrics_proxy, history_backup):
    app.command(cls=PlainCommand, rich_help_panel="Run by the controller's pods")(pod_command)
app.add_typer(inventory.app, name="inventory")
app.add_typer(simulate.app, name="simulate")


def main() -> None:
    try:
        app(prog_name="gpuyard")
    except (GpuyardError, OSError) as error:
        sys.exit(f"gpuyard: {error}")

"""`kubectl gpu`. Each subcommand imports what it needs when it runs, to keep start-up short."""

import sys

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.api.text import printable
from gpuyard.cli.kubectl import history, maintenance, partition, service

app = typer.Typer(
    help="Day-to-day work with a cluster's GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(history.find)
app.command()(history.history)
for name, command in service.COMMANDS.items():
    app.command(name)(command)
app.add_typer(partition.app, name="partition")
app.add_typer(maintenance.upgrade, name="upgrade")
app.command()(maintenance.smoke)
app.add_typer(maintenance.recovery, name="recovery")


def main() -> None:
    try:
        app(prog_name="kubectl gpu")
    except (GpuyardError, OSError) as error:
        sys.exit(f"kubectl gpu: {printable(str(error))}")

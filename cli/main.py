"""The `gpuyard` command. Each subcommand imports what it needs when it runs, to keep start-up short."""

import sys

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli import agent, discover, simulate

app = typer.Typer(
    help="One Kubernetes DRA driver for NVIDIA and Intel GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(agent.agent)
app.command()(discover.discover)
app.add_typer(simulate.app, name="simulate")


def main() -> None:
    try:
        app(prog_name="gpuyard")
    except (GpuyardError, OSError) as error:
        sys.exit(f"gpuyard: {error}")

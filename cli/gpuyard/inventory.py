"""`gpuyard inventory collect`: a drop-in replacement for gpuid, the exporter of GPU serial numbers."""

import logging
import os
import signal
import sys

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.help import PlainCommand, PlainGroup

log = logging.getLogger(__name__)

app = typer.Typer(
    cls=PlainGroup,
    help="Collect GPU serial numbers on a cluster that has no gpuyard agent.",
    no_args_is_help=True,
)


@app.command(cls=PlainCommand)
def collect() -> None:
    """Read serials by running nvidia-smi in existing pods, label their nodes, and export the serials.

    This replaces gpuid, and takes its environment variables. See docs/tasks/replace-gpuid.md.
    """
    # During start-up there is nothing to clean up. The collector installs its own handlers afterwards.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())

    import asyncio

    from gpuyard.inventory.gpuid import main, settings

    with json_logging(settings.log_level(os.environ), service="gpuid"):
        try:
            asyncio.run(main.run(settings.read(os.environ)))
        except GpuyardError as error:
            lease_lost = isinstance(error, main.LeaseLost)
            log.error("stopped" if lease_lost else "cannot start", extra={"err": str(error)})
            raise typer.Exit(1 if lease_lost else 2) from None

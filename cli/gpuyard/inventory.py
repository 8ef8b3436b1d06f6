"""`gpuyard inventory`."""

import logging
import os
import signal
import sys

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.json_logs import json_logging

log = logging.getLogger(__name__)

app = typer.Typer(help="Serial numbers, on a cluster that has no gpuyard agent.", no_args_is_help=True)


@app.command()
def collect() -> None:
    """Read serials with nvidia-smi in another stack's pods, label their nodes and export them.

    It takes gpuid's environment variables: see docs/tasks/replace-gpuid.md.
    """
    for number in (signal.SIGTERM, signal.SIGINT):  # Until there is something to clean up.
        signal.signal(number, lambda *_: sys.exit())

    import asyncio

    from gpuyard.inventory.gpuid import main, settings

    with json_logging(settings.log_level(os.environ), service="gpuid"):
        try:
            asyncio.run(main.run(settings.read(os.environ)))
        except GpuyardError as error:
            lost = isinstance(error, main.LeaseLost)
            log.error("stopped" if lost else "cannot start", extra={"err": str(error)})
            raise typer.Exit(1 if lost else 2) from None

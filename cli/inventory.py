"""`gpuyard inventory`."""

import logging
import os
import signal
import sys

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.logs import logged

log = logging.getLogger(__name__)

app = typer.Typer(help="Serial numbers, on a cluster that has no gpuyard agent.", no_args_is_help=True)


@app.command()
def collect() -> None:
    """Read serials with nvidia-smi in another stack's pods, label their nodes and export them.

    It takes gpuid's environment variables: see docs/collect.md.
    """
    for number in (signal.SIGTERM, signal.SIGINT):  # Until there is something to clean up.
        signal.signal(number, lambda *_: sys.exit())

    import asyncio

    from gpuyard.inventory.collect import service, settings

    with logged(settings.log_level(os.environ), service="gpuid"):
        try:
            asyncio.run(service.run(settings.read(os.environ)))
        except GpuyardError as error:
            lost = isinstance(error, service.LeaseLost)
            log.error("stopped" if lost else "cannot start", extra={"err": str(error)})
            raise typer.Exit(1 if lost else 2) from None

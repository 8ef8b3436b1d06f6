"""`gpuyard history-backup`: the process in a pod that keeps a copy of the history on another node."""

from pathlib import Path
from typing import Annotated

from gpuyard.api import history
from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option


def history_backup(
    folder: Annotated[Path, option("--backup-dir", "Keep the copy in this folder.", metavar="DIR")],
    token_digest: Annotated[
        str,
        option("--token-sha256", "Accept only the bearer token that has this SHA-256 digest.", metavar="HEX"),
    ],
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Keep a copy of the controller's history, from which the controller can restore it."""
    from aiohttp import web

    from gpuyard.inventory.history.backup_server import BackupServer

    with json_logging(log_level):
        app = BackupServer(folder, token_digest).app
        web.run_app(app, port=history.BACKUP_PORT, access_log=None, print=None, shutdown_timeout=3)

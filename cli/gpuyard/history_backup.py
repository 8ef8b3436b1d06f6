"""`gpuyard history-backup`."""

from pathlib import Path
from typing import Annotated

from gpuyard.api import history
from gpuyard.cli import options
from gpuyard.cli.gpuyard.json_logs import json_logging
from gpuyard.cli.options import option


def history_backup(
    folder: Annotated[Path, option("--backup-dir", "The folder that has the copy.", metavar="DIR")],
    token_digest: Annotated[
        str, option("--token-sha256", "The digest of the controller's bearer token.", metavar="HEX")
    ],
    log_level: options.LogLevel = options.Level.INFO,
) -> None:
    """Hold a copy of the history for the controller."""
    from aiohttp import web

    from gpuyard.inventory.history.backup_server import BackupServer

    with json_logging(log_level):
        app = BackupServer(folder, token_digest).app
        web.run_app(app, port=history.BACKUP_PORT, access_log=None, print=None, shutdown_timeout=3)

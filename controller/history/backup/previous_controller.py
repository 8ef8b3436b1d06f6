"""Copies the history from a controller that has it only in an `emptyDir`, as release 0.1.0 did by default.

A rolling update ends that pod once its successor is ready, so the successor does this first.
"""

import asyncio
import logging
import time
from datetime import datetime

from gpuyard.api.errors import GpuyardError
from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.api.json_types import Json
from gpuyard.controller.config import BackupMode, HistoryBackup
from gpuyard.controller.history.backup.client import BackupClient
from gpuyard.controller.history.backup.pods import (
    POD_START_SECONDS,
    BackupLocation,
    BackupPods,
    controller_container,
)
from gpuyard.inventory.history.database import Database
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import POD

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


async def copy_history(client: Client, database: Database, settings: HistoryBackup, namespace: str) -> None:
    """It gives up in the end, since an upgrade that never finishes would keep the old agents for good."""
    deadline, pods = time.monotonic() + POD_START_SECONDS, None
    while True:
        try:
            pods = pods or BackupPods(
                client, settings, namespace, await client.get(POD.path(namespace, settings.pod_name))
            )
            await _copy(pods, BackupClient(database, pods.token))
            return
        except (GpuyardError, OSError) as error:
            if time.monotonic() > deadline:
                log.error("the old controller's history was not copied: %s", error)
                return
        await asyncio.sleep(_POLL_SECONDS)


async def _copy(pods: BackupPods, client: BackupClient) -> None:
    started = {
        BackupLocation("emptyDir", pod["spec"]["nodeName"], pod["metadata"]["uid"]): pod["status"][
            "startTime"
        ]
        for pod in await pods.pods_named(CONTROLLER_NAME)
        if _has_only_an_empty_dir(pod)
    }
    if not started:
        return
    urls, problems = await pods.run_only(started)
    if problems:
        raise GpuyardError("; ".join(problems.values()))
    for place, url in urls.items():
        await client.restore(url, datetime.fromisoformat(started[place]).timestamp())
        log.info("copied the history from %s", place)
    await pods.run_only(())


def _has_only_an_empty_dir(pod: Json) -> bool:
    arguments = controller_container(pod).get("args", ())
    unprotected = "--history-ephemeral" in arguments and f"--history-backup={BackupMode.ON}" not in arguments
    return unprotected and pod["status"].get("phase") == "Running"

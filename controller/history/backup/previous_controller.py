"""Copies the history from a controller that has it only in an `emptyDir`, as release 0.1.0 did by default.

A rolling update ends that pod once its successor is ready, so the successor does this first.
"""

import asyncio
import logging
import time

from gpuyard.api.errors import GpuyardError
from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.api.timestamps import parse_timestamp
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
from gpuyard.kube.objects import Pod

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


async def copy_history(client: Client, database: Database, settings: HistoryBackup, namespace: str) -> None:
    """Give up in the end, since an upgrade that never finishes would keep the old agents for good."""
    deadline = time.monotonic() + POD_START_SECONDS
    pods = None
    while True:
        try:
            if pods is None:
                controller = await client.get(POD.path(namespace, settings.pod_name))
                pods = BackupPods(client, settings, namespace, controller)
            await _copy(pods, BackupClient(database, pods.token))
            return
        except (GpuyardError, OSError) as error:
            if time.monotonic() > deadline:
                log.error("the old controller's history was not copied: %s", error)
                return
        await asyncio.sleep(_POLL_SECONDS)


async def _copy(pods: BackupPods, client: BackupClient) -> None:
    start_times = {}
    for pod in await pods.pods_named(CONTROLLER_NAME):
        if _has_only_an_empty_dir(pod):
            location = BackupLocation("emptyDir", pod["spec"]["nodeName"], pod["metadata"]["uid"])
            start_times[location] = parse_timestamp(pod["status"]["startTime"])
    if not start_times:
        return
    urls, problems = await pods.run_only(start_times)
    if problems:
        raise GpuyardError("; ".join(problems.values()))
    for location, url in urls.items():
        await client.restore(url, start_times[location])
        log.info("copied the history from %s", location)
    await pods.run_only(())


def _has_only_an_empty_dir(pod: Pod) -> bool:
    arguments = controller_container(pod).get("args", ())
    is_unprotected = (
        "--history-ephemeral" in arguments and f"--history-backup={BackupMode.ON}" not in arguments
    )
    return is_unprotected and pod["status"].get("phase") == "Running"

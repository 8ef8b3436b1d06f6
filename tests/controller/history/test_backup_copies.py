"""The backup's steps on a cluster with no StorageClass, against a real backup server on loopback."""

import asyncio
from contextlib import AsyncExitStack, closing

from aiohttp.test_utils import TestServer

from gpuyard.api import history
from gpuyard.controller.config import BackupMode, HistoryBackup
from gpuyard.controller.history.backup.copies import BackupCopies
from gpuyard.inventory.history.backup_server import BackupServer
from gpuyard.inventory.history.coverage import IngestProgress, QueryScope, incomplete_reasons
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.writer import HistoryWriter

SETTINGS = HistoryBackup(BackupMode.ON, "controller", "/var/lib/kubelet", "", "1Gi")
CONTROLLER_POD = {
    "metadata": {"name": "controller", "uid": "1"},
    "spec": {"nodeName": "node", "containers": [{"name": "controller", "image": "gpuyard"}]},
}


class OneNodeApi:
    """Stands in for the API server and the kubelet: creating a backup pod starts its server."""

    def __init__(self, folder, servers, monkeypatch):
        self._folder = folder
        self._servers = servers
        self._monkeypatch = monkeypatch
        self._objects = {"/api/v1/nodes/node": {"metadata": {"name": "node"}}}
        self._pods = []

    async def get(self, path):
        return CONTROLLER_POD

    async def get_or_none(self, path):
        return self._objects.get(path)

    async def apply(self, path, body, manager):
        self._objects[path] = body

    async def list_or_none(self, path, query=None):
        return self._pods if path.endswith("/pods") else []

    async def delete(self, path, metadata):
        self._pods = []

    async def create(self, path, pod):
        token_digest = pod["spec"]["containers"][0]["args"][-1].removeprefix("--token-sha256=")
        server = await self._servers.enter_async_context(
            TestServer(BackupServer(self._folder, token_digest).app)
        )
        self._monkeypatch.setattr(history, "BACKUP_PORT", server.port)
        pod["metadata"] |= {"name": "backup", "uid": token_digest}
        pod["status"] = {"podIP": server.host, "conditions": [{"type": "Ready", "status": "True"}]}
        self._pods = [pod]
        return pod


def test_the_next_controller_restores_what_was_backed_up_on_the_node(tmp_path, monkeypatch):
    async def lead(api, database, while_leading):
        copies = BackupCopies(api, database, SETTINGS, "gpuyard", lambda: None)
        assert copies.restoring
        await copies.restore_and_save(has_policy=True)
        assert copies.unrestored() == []
        assert "backed up on the node node" in copies.condition(None).message
        while_leading()
        await copies.stop()

    async def scenario(first, second):
        writer = HistoryWriter(first, "id", "east")
        writer.register_cluster()
        async with AsyncExitStack() as servers:
            api = OneNodeApi(tmp_path / "backup", servers, monkeypatch)
            await lead(api, first, lambda: writer.note_recording(100, 5000))
            await lead(api, second, lambda: None)

    def lacks(database, since):
        reasons = incomplete_reasons(database, QueryScope(since, 4000), IngestProgress("id"), 5000)
        return [entry["reason"] for entry in reasons]

    with closing(Database(tmp_path / "first")) as first, closing(Database(tmp_path / "second")) as second:
        asyncio.run(scenario(first, second))
        assert lacks(second, since=200) == []
        assert lacks(second, since=-5000) == ["NotRecorded"]

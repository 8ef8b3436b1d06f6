"""The ConfigMap that tells the next controller where the history's backups are."""

import json
from collections.abc import Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.controller.history.backup.pods import BackupLocation
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP

NAME = "gpuyard-history-backups"

_KEY = "backups.json"
_VERSION = 1
_MAX_LOCATIONS = 16


class BackupList:
    def __init__(self, client: Client, namespace: str) -> None:
        self.locations: list[BackupLocation] = []
        self._client = client
        self._namespace = namespace
        self._path = CONFIG_MAP.path(namespace, NAME)

    async def read(self) -> None:
        stored = await self._client.get_or_none(self._path)
        if not stored:
            self.locations = []
            return
        try:
            document = json.loads(stored["data"][_KEY])
            locations = [BackupLocation(entry["kind"], str(entry["name"])) for entry in document["backups"]]
            has_known_kinds = all(location.kind in ("claim", "node") for location in locations)
            readable = document["version"] == _VERSION and has_known_kinds
        except (KeyError, TypeError, ValueError, RecursionError):
            readable = False
        if not readable:
            problem = "is damaged or from a later release; correct or delete it"
            raise GpuyardError(f"the ConfigMap {self._namespace}/{NAME} {problem}")
        self.locations = locations

    async def write(self, locations: Sequence[BackupLocation]) -> None:
        """Store the list if it has changed. Only the last few locations are kept."""
        kept = list(dict.fromkeys(locations))[-_MAX_LOCATIONS:]
        if kept == self.locations:
            return
        backups = [{"kind": location.kind, "name": location.name} for location in kept]
        data = {_KEY: json.dumps({"version": _VERSION, "backups": backups})}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": data}
        await self._client.apply(self._path, body, manager="gpuyard")
        self.locations = kept

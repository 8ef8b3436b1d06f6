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
_MAX_PLACES = 16


class BackupList:
    def __init__(self, client: Client, namespace: str) -> None:
        self.locations: list[BackupLocation] = []
        self._client = client
        self._namespace = namespace
        self._path = CONFIG_MAP.path(namespace, NAME)

    async def read(self) -> None:
        if not (stored := await self._client.get_or_none(self._path)):
            self.locations = []
            return
        try:
            document = json.loads(stored["data"][_KEY])
            places = [BackupLocation(each["kind"], str(each["name"])) for each in document["backups"]]
            readable = document["version"] == _VERSION and all(p.kind in ("claim", "node") for p in places)
        except (KeyError, TypeError, ValueError, RecursionError):
            readable = False
        if not readable:
            problem = "is damaged or from a later release; correct or delete it"
            raise GpuyardError(f"the ConfigMap {self._namespace}/{NAME} {problem}")
        self.locations = places

    async def write(self, places: Sequence[BackupLocation]) -> None:
        if (kept := list(dict.fromkeys(places))[-_MAX_PLACES:]) == self.locations:
            return
        backups = [{"kind": place.kind, "name": place.name} for place in kept]
        data = {_KEY: json.dumps({"version": _VERSION, "backups": backups})}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": data}
        await self._client.apply(self._path, body, manager="gpuyard")
        self.locations = kept

"""Which nodes are being disrupted, and why. Every cause draws on the one limit."""

import asyncio
import json
import time
from collections.abc import Callable

from pydantic import BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP

NAME = "gpuyard-disruptions"
KEY = "ledger.json"
VERSION = 1

Places = dict[str, dict[str, float]]
"""By node, since when each cause has had it."""


class _Ledger(BaseModel):
    version: int = Field(ge=VERSION, le=VERSION)
    nodes: Places


class DisruptionBudget:
    """A place is stored before it is used, and only over the version that was read. So neither a restart
    nor two leaders can exceed the limit.
    """

    def __init__(self, client: Client, namespace: str) -> None:
        self.disrupted: Places = {}
        self._client = client
        self._namespace = namespace
        self._path = CONFIG_MAP.path(namespace, NAME)
        self._stored: Json | None = None
        self._read = False
        self._turn = asyncio.Lock()

    async def nodes_disrupted_by(self, cause: str) -> list[str]:
        async with self._turn:
            await self._load()
            return [node for node, own in self.disrupted.items() if cause in own]

    async def has_room(self, node: str, limit: int) -> bool:
        async with self._turn:
            await self._load()
            return len(self.disrupted.keys() | {node}) <= limit

    async def reserve(self, node: str, cause: str, limit: int | None) -> bool:
        """With no limit it always has room, and still counts against the others."""
        async with self._turn:
            return await self._take(node, cause, limit)

    async def _take(self, node: str, cause: str, limit: int | None) -> bool:
        await self._load()
        if cause not in self.disrupted.get(node, {}):
            if limit is not None and len(self.disrupted.keys() | {node}) > limit:
                return False
            await self._store(self.disrupted | {node: self.disrupted.get(node, {}) | {cause: time.time()}})
        return True

    async def release(self, cause: str, is_over: Callable[[str, float], bool]) -> None:
        """`is_over` is given each node that the cause has, and for how many seconds it has had it."""
        async with self._turn:
            await self._release(cause, is_over)

    async def _release(self, cause: str, is_over: Callable[[str, float], bool]) -> None:
        await self._load()
        over = {
            n for n, own in self.disrupted.items() if cause in own and is_over(n, time.time() - own[cause])
        }
        if over:
            left = {
                n: {c: t for c, t in own.items() if c != cause or n not in over}
                for n, own in self.disrupted.items()
            }
            await self._store({node: own for node, own in left.items() if own})

    def invalidate(self) -> None:
        """It is read again when it is next needed."""
        self._read = False

    async def remove(self) -> None:
        await self._client.delete(self._path, {})
        self.disrupted, self._read = {}, False

    async def _load(self) -> None:
        if self._read:
            return
        self._stored = await self._client.get_or_none(self._path)
        try:
            text = (self._stored.get("data") or {}).get(KEY, "") if self._stored else None
            self.disrupted = {} if text is None else _Ledger.model_validate_json(text).nodes
        except ValidationError:
            raise GpuyardError(
                f"the ConfigMap {self._namespace}/{NAME} is not a ledger of version {VERSION}, so nothing "
                "is disrupted unasked; delete it to start afresh"
            ) from None
        self._read = True

    async def _store(self, places: Places) -> None:
        self._read = False  # Unless the write is known to have worked.
        data = {"data": {KEY: json.dumps({"version": VERSION, "nodes": places}, indent=1)}}
        if self._stored:
            self._stored = await self._client.replace(self._path, self._stored | data)
        else:
            body = {"metadata": {"name": NAME}} | data
            self._stored = await self._client.create(CONFIG_MAP.path(self._namespace), body)
        self.disrupted, self._read = places, True

"""The disruption budget: which nodes are being disrupted, and why. All causes share one limit."""

import asyncio
import json
import time
from collections.abc import Callable
from enum import StrEnum

from pydantic import BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.controller.framework.context import Context
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CONFIG_MAP
from gpuyard.kube.objects import ConfigMap

NAME = "gpuyard-disruptions"
KEY = "ledger.json"
VERSION = 1

Disruptions = dict[str, dict[str, float]]
"""For each node, the time at which each cause reserved it."""


class Cause(StrEnum):
    DRAIN = "drain"
    UNHEALTHY = "unhealthy"
    MAINTENANCE = "maintenance"


class _Ledger(BaseModel):
    version: int = Field(ge=VERSION, le=VERSION)
    nodes: Disruptions


class DisruptionBudget:
    """Keeps the reservations in a ConfigMap.

    A reservation is stored before it is used, and only over the version that was read. So neither a restart
    nor two leaders can exceed the limit.
    """

    def __init__(self, client: Client, namespace: str) -> None:
        self.disrupted: Disruptions = {}
        self._client = client
        self._namespace = namespace
        self._path = CONFIG_MAP.path(namespace, NAME)
        self._config_map: ConfigMap | None = None
        self._is_loaded = False
        self._lock = asyncio.Lock()
        self._release_handlers: list[Callable[[], None]] = []

    def on_release(self, handler: Callable[[], None]) -> None:
        """Call `handler` whenever a reservation has ended, which may make room for a node that waits."""
        self._release_handlers.append(handler)

    async def nodes_disrupted_by(self, cause: str) -> list[str]:
        async with self._lock:
            await self._load()
            return [node for node, causes in self.disrupted.items() if cause in causes]

    async def has_room(self, node: str, limit: int) -> bool:
        async with self._lock:
            await self._load()
            return self._fits(node, limit)

    async def reserve(self, node: str, cause: str, limit: int | None) -> bool:
        """Return whether `cause` now has the node. With no limit it does, and still counts against others."""
        async with self._lock:
            await self._load()
            causes = self.disrupted.get(node, {})
            if cause in causes:
                return True
            if limit is not None and not self._fits(node, limit):
                return False
            await self._store(self.disrupted | {node: causes | {cause: time.time()}})
            return True

    async def release(self, cause: str, is_over: Callable[[str, float], bool]) -> None:
        """End those reservations of `cause` for which `is_over(node, seconds_reserved)` is true."""
        async with self._lock:
            await self._load()
            remaining: Disruptions = {}
            for node, causes in self.disrupted.items():
                kept = dict(causes)
                if cause in causes and is_over(node, time.time() - causes[cause]):
                    del kept[cause]
                if kept:
                    remaining[node] = kept
            if remaining != self.disrupted:
                await self._store(remaining)
                for handler in self._release_handlers:
                    handler()

    def invalidate(self) -> None:
        """Read the ConfigMap again when it is next needed."""
        self._is_loaded = False

    async def remove(self) -> None:
        await self._client.delete(self._path, {})
        self.disrupted = {}
        self.invalidate()

    def _fits(self, node: str, limit: int) -> bool:
        return len(self.disrupted.keys() | {node}) <= limit

    async def _load(self) -> None:
        if self._is_loaded:
            return
        self._config_map = await self._client.get_or_none(self._path)
        self.disrupted = self._parse(self._config_map) if self._config_map else {}
        self._is_loaded = True

    def _parse(self, config_map: ConfigMap) -> Disruptions:
        try:
            return _Ledger.model_validate_json((config_map.get("data") or {}).get(KEY, "")).nodes
        except ValidationError:
            raise GpuyardError(
                f"cannot parse the ConfigMap {self._namespace}/{NAME} (expected version {VERSION}), so "
                "automatic evictions and maintenance are paused; delete it to reset the disruption budget"
            ) from None

    async def _store(self, disrupted: Disruptions) -> None:
        # If the write fails, it may still have been stored.
        self.invalidate()
        data = {KEY: json.dumps({"version": VERSION, "nodes": disrupted}, indent=1)}
        if self._config_map:
            self._config_map = await self._client.replace(self._path, {**self._config_map, "data": data})
        else:
            body = {"metadata": {"name": NAME}, "data": data}
            self._config_map = await self._client.create(CONFIG_MAP.path(self._namespace), body)
        self.disrupted = disrupted
        self._is_loaded = True


def shared_budget(context: Context) -> DisruptionBudget:
    """Pass this to `Context.get` for the controller's one budget."""
    return DisruptionBudget(context.client, context.installation.namespace)

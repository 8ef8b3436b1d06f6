"""Leader election: the Kubernetes client's, on our own transport and with a deadline."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Self

from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.leaderelectionrecord import LeaderElectionRecord

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import LEASE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LeaseTiming:
    """In seconds."""

    duration: float
    renew_deadline: float
    """The work ends then, well before another candidate may take the lease for expired."""
    retry_period: float

    @classmethod
    def from_duration(cls, duration: float) -> Self:
        return cls(duration, duration * 2 / 3, max(1, duration * 2 / 15))


class LeaderElector:
    def __init__(self, client: Client, namespace: str, name: str, identity: str, timing: LeaseTiming) -> None:
        self.is_leader = False
        self.problem: str | None = None
        self._lock = _Lock(client, namespace, name, identity)
        self._patience, self._pause = timing.renew_deadline, timing.retry_period
        # Only its single attempts are used, and those read nothing but the duration.
        config = Config(self._lock, 15, 10, 2, NotImplemented, None)
        config.lease_duration = math.ceil(timing.duration)
        self._election = LeaderElection(config)

    async def lead(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Run `work` whenever we hold the lease, until cancelled."""
        while True:
            await self.lead_once(work)
            log.warning("lost the lease; standing by")
            await asyncio.sleep(self._pause)

    async def lead_once(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Wait for the lease, and run `work` until it is lost."""
        while not (deadline := await self._try()):  # noqa: ASYNC110 - only asking tells
            await asyncio.sleep(self._pause)
        log.info("leading")
        with suppress(TimeoutError):
            await self._hold(deadline, work)

    async def release(self) -> None:
        """After `lead` has ended. It spares the next leader the wait."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(self._pause):
                await self._lock.release()

    async def _hold(self, first: float, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self.is_leader = True
        try:
            async with asyncio.timeout_at(first) as limit, asyncio.TaskGroup() as group:
                group.create_task(work())
                while True:
                    await asyncio.sleep(self._pause)
                    if deadline := await self._try():
                        limit.reschedule(deadline)
        finally:
            self.is_leader = False

    async def _try(self) -> float | None:
        """The time until which the lease is surely ours."""
        began, won, problem = asyncio.get_running_loop().time(), False, None
        try:
            won = await self._election.try_acquire_or_renew()
        except ApiError as error:
            problem = None if error.status == HTTPStatus.CONFLICT else str(error)
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
        return began + self._patience if won else None


class _Lock:
    """The client's own LeaseLock needs its generated classes, and has no deadline on its calls."""

    def __init__(self, client: Client, namespace: str, name: str, identity: str) -> None:
        self.name, self.namespace, self.identity = name, namespace, identity
        self._client = client
        self._stored: Json = {}

    async def get(self, name: str, namespace: str) -> tuple[bool, object]:
        self._stored = await self._client.get_or_none(LEASE.path(namespace, name)) or {}
        spec = self._stored.get("spec", {})
        keys = ("holderIdentity", "leaseDurationSeconds", "acquireTime", "renewTime")
        return True, LeaderElectionRecord(*(spec.get(key) or None for key in keys))

    async def update(self, name: str, namespace: str, record: LeaderElectionRecord) -> bool:
        now, before = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), self._stored.get("spec", {})
        spec = before | {"leaseDurationSeconds": int(record.lease_duration), "renewTime": now}
        if before.get("holderIdentity") != self.identity:
            transitions = before.get("leaseTransitions", -1) + 1
            spec |= {"holderIdentity": self.identity, "acquireTime": now, "leaseTransitions": transitions}
        if self._stored:
            await self._replace(spec)
        else:
            self._stored = await self._client.create(
                LEASE.path(namespace), LEASE.manifest(name, namespace, spec)
            )
        return True

    async def release(self) -> None:
        await self.get(self.name, self.namespace)
        if (spec := self._stored.get("spec", {})).get("holderIdentity") == self.identity:
            await self._replace(spec | {"holderIdentity": None})

    async def _replace(self, spec: Json) -> None:
        path = LEASE.path(self.namespace, self.name)
        self._stored = await self._client.replace(path, self._stored | {"spec": spec})

"""Leader election on a Lease, which any client-go candidate can share.

The `kubernetes` package has its own, but that needs the generated API classes, has no deadline on its calls,
and judges expiry by the wall clock, so a step of the clock could make two leaders.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Self

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import LEASE

log = logging.getLogger(__name__)

Work = Callable[[], Coroutine[None, None, None]]


@dataclass(frozen=True)
class LeaseTiming:
    """All three times are in seconds."""

    duration: float
    renew_deadline: float
    """The leader stops work this long after its last renewal, well before another may take the lease."""
    retry_period: float

    @classmethod
    def from_duration(cls, duration: float) -> Self:
        """Keep the proportions of Kubernetes' defaults, which are 15, 10 and 2 seconds."""
        return cls(duration, duration * 2 / 3, max(1, duration * 2 / 15))


class LeaderElector:
    def __init__(self, client: Client, namespace: str, name: str, identity: str, timing: LeaseTiming) -> None:
        self.is_leader = False
        self.problem: str | None = None
        self._client = client
        self._namespace = namespace
        self._name = name
        self._path = LEASE.path(namespace, name)
        self._identity = identity
        self._timing = timing
        self._observed_spec: Json | None = None
        self._observed_at = 0.0

    async def lead(self, work: Work) -> None:
        """Run `work` whenever this process holds the lease, until cancelled."""
        while True:
            await self.lead_once(work)
            log.warning("lost the lease; standing by")
            await asyncio.sleep(self._timing.retry_period)

    async def lead_once(self, work: Work) -> None:
        """Wait for the lease, and run `work` until the lease is lost."""
        deadline = await self._attempt()
        while deadline is None:
            await asyncio.sleep(self._timing.retry_period)
            deadline = await self._attempt()
        log.info("leading")
        with suppress(TimeoutError):
            await self._work_while_renewing(deadline, work)

    async def release(self) -> None:
        """Give the lease up after `lead` has ended, so that the next leader need not wait for its expiry."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(self._timing.retry_period):
                lease = await self._client.get(self._path)
                if lease.get("spec", {}).get("holderIdentity") == self._identity:
                    lease["spec"]["holderIdentity"] = None
                    await self._client.replace(self._path, lease)

    async def _work_while_renewing(self, first_deadline: float, work: Work) -> None:
        self.is_leader = True
        try:
            async with asyncio.timeout_at(first_deadline) as timeout, asyncio.TaskGroup() as group:
                group.create_task(work())
                while True:
                    await asyncio.sleep(self._timing.retry_period)
                    if deadline := await self._attempt():
                        timeout.reschedule(deadline)
        finally:
            self.is_leader = False

    async def _attempt(self) -> float | None:
        """Return the event loop's time until which the lease is surely ours, or None if it is not."""
        started = asyncio.get_running_loop().time()
        acquired = False
        problem = None
        try:
            acquired = await self._acquire_or_renew()
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # A conflict only means that another candidate was first.
                problem = str(error)
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
        return started + self._timing.renew_deadline if acquired else None

    async def _acquire_or_renew(self) -> bool:
        lease = await self._client.get_or_none(self._path)
        if lease is None:
            manifest = LEASE.manifest(self._name, self._namespace, self._renewed({}))
            await self._client.create(LEASE.path(self._namespace), manifest)
            return True
        spec = lease.get("spec", {})
        if self._is_held_by_another(spec):
            return False
        await self._client.replace(self._path, {**lease, "spec": self._renewed(spec)})
        return True

    def _is_held_by_another(self, spec: Json) -> bool:
        """A lease expires once we have seen it unchanged for its duration, so no two clocks are compared."""
        now = asyncio.get_running_loop().time()
        if spec != self._observed_spec:
            self._observed_spec = spec
            self._observed_at = now
        if spec.get("holderIdentity") in (None, "", self._identity):
            return False
        duration: float = spec.get("leaseDurationSeconds") or self._timing.duration
        return now < self._observed_at + duration

    def _renewed(self, spec: Json) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        renewed = spec | {"leaseDurationSeconds": math.ceil(self._timing.duration), "renewTime": now}
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", -1) + 1
            renewed |= {"holderIdentity": self._identity, "acquireTime": now, "leaseTransitions": transitions}
        return renewed

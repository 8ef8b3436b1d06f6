"""Makes the history outlive the controller's pod, with no volume that could keep that pod from starting.

One copy is kept current: on a claim if that works, or else on the controller's node. A copy is added to the
store before it is replaced or deleted, so one that is out of reach for a time is not lost.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.controller.config import BackupMode, HistoryBackup
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.history.backup.client import BackupClient
from gpuyard.controller.history.backup.location_list import BackupList
from gpuyard.controller.history.backup.pods import NAME, POD_START_SECONDS, BackupLocation, BackupPods
from gpuyard.inventory.history.database import Database
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop, backoff_delays
from gpuyard.kube.kinds import NODE, POD, Kind, is_terminating

log = logging.getLogger(__name__)

_VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
_STORAGE_CLASS = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses")
_DEFAULT_CLASS = [
    f"storageclass.{domain}/is-default-class" for domain in ("kubernetes.io", "beta.kubernetes.io")
]
_CLAIM = BackupLocation("claim", NAME)

_SAVE_SECONDS = 1
_REVIEW_SECONDS = 60
_LAST_RETRY_SECONDS = 600
_LAST_SAVE_SECONDS = 2.5


@dataclass
class _Retry:
    """A failed transfer is repeated ever more slowly, since it may be of gigabytes."""

    problem: str = ""
    url: str = ""
    not_before: float = 0
    pauses: Iterator[float] = field(default_factory=lambda: backoff_delays(_LAST_RETRY_SECONDS))


@dataclass(frozen=True)
class _Tools:
    """These need the controller's own pod, which has to be read first."""

    node: BackupLocation
    pods: BackupPods
    client: BackupClient


class HistoryBackupReconciler:
    def __init__(
        self,
        client: Client,
        database: Database,
        settings: HistoryBackup,
        namespace: str,
        restored: Callable[[], None],
    ) -> None:
        self.loop = ControlLoop("history backup", self._step, _SAVE_SECONDS)
        self.restoring = True
        """Recording waits while this is true, or it would export again what has been exported."""
        self._client = client
        self._database = database
        self._settings = settings
        self._namespace = namespace
        self._on_restored = restored
        self._has_policy = False
        self._list = BackupList(client, namespace)
        self._tools: _Tools | None = None
        self._targets: list[BackupLocation] = []
        """The places that may hold the current copy, the best first."""
        self._urls: dict[BackupLocation, str] = {}
        self._unreachable: dict[BackupLocation, str] = {}
        """Why each other place that is needed has no URL."""
        self._retries: dict[BackupLocation, _Retry] = {}
        self._restored: set[BackupLocation] = set()
        self._saved_to: BackupLocation | None = None
        self._saved_url = ""
        self._began = self._last_saved = self._last_settled = self._next_review = time.monotonic()

    def follow(self, *, has_policy: bool) -> None:
        """Without a policy nothing is recorded, and the namespace may not admit a backup pod."""
        if has_policy != self._has_policy:
            self._has_policy, self._next_review = has_policy, 0
            self._last_saved = self._last_settled = time.monotonic()

    async def run(self) -> None:
        """On the leader."""
        self._began = self._last_saved = self._last_settled = self._next_review = time.monotonic()
        self.restoring, self._restored, self._saved_to = True, set(), None
        try:
            await self.loop.run()
        finally:
            if self._tools and self._saved_to:
                with suppress(GpuyardError, OSError):
                    async with asyncio.timeout(_LAST_SAVE_SECONDS):
                        await self._tools.client.save_changes(self._saved_url)

    def unread(self) -> list[str]:
        """A sentence for each backup that has history which the store may lack."""
        if self.restoring:
            return ["The controller is restoring the history from its backup."]
        return [
            f"The history's backup on {place} has not been restored: {problem}."
            for place in self._list.locations
            if place not in self._restored and (problem := self._problem(place))
        ]

    def verdict(self) -> ConditionResult | None:
        """None while a backup pod has its time to start."""
        if place := self._saved_to:
            message = f"the history and the outbox are backed up on {place}"
            if place != _CLAIM:
                why = self._problem(_CLAIM) or "the cluster has no default StorageClass"
                message += f", and would be lost with it; no volume is used, since {why}"
            return ConditionResult("True", "BackedUp", message)
        if time.monotonic() - self._last_saved < POD_START_SECONDS:
            return None
        problems = [f"{place}: {problem}" for place in self._targets if (problem := self._problem(place))]
        cause = "; ".join(problems) or self.loop.problem
        message = f"what is recorded now would be lost with the controller's pod; {cause}"
        return ConditionResult("False", "BackupFailing", message) if cause else None

    def _problem(self, place: BackupLocation) -> str | None:
        return self._unreachable.get(place) or self._retries.get(place, _Retry()).problem

    async def _step(self) -> None:
        try:
            self._tools = tools = self._tools or await self._make_tools()
            if time.monotonic() >= self._next_review:
                try:
                    await self._review(tools)
                except GpuyardError:
                    if not self._saved_to:  # A copy that is current stays so without the API server.
                        raise
            await self._restore(tools.client)
        finally:
            if time.monotonic() - self._began > POD_START_SECONDS:
                self._end_restoring()
        if not self.restoring:
            await self._save(tools.client)
            await self._delete_outdated(tools.client)

    async def _make_tools(self) -> _Tools:
        pod = await self._client.get(POD.path(self._namespace, self._settings.pod_name))
        pods = BackupPods(self._client, self._settings, self._namespace, pod)
        return _Tools(
            BackupLocation("node", pod["spec"]["nodeName"]), pods, BackupClient(self._database, pods.token)
        )

    async def _review(self, tools: _Tools) -> None:
        """Find out which places there are, and keep a pod for each that is needed."""
        now, refused = time.monotonic(), {}
        self._next_review = now + min((now - self._last_settled) / 10, _REVIEW_SECONDS)
        await self._list.read()
        listed = [place for place in self._list.locations if await self._exists(place)]
        # A node that has gone may come back with its copy, so it stays listed unless that has been read.
        await self._list.write([p for p in self._list.locations if p in listed or p not in self._restored])
        targets = []
        if self._settings.mode is BackupMode.ON and (self._has_policy or self._saved_to):
            try:
                targets += [_CLAIM] * await self._make_claim()
            except GpuyardError as error:
                refused[_CLAIM] = str(error)
            if not (targets and (self._saved_to == _CLAIM or (self.restoring and _CLAIM in listed))):
                targets.append(tools.node)
        self._urls, unreachable = await tools.pods.run_only(list(dict.fromkeys([*listed, *targets])))
        self._targets, self._unreachable = targets, unreachable | refused
        if not self._unreachable:
            self._last_settled, self._next_review = now, now + _REVIEW_SECONDS

    async def _exists(self, place: BackupLocation) -> bool:
        if place.kind == "node":
            return bool(await self._client.get_or_none(NODE.path(name=place.name)))
        claim = await self._client.get_or_none(_VOLUME_CLAIM.path(self._namespace, place.name))
        return bool(claim and not is_terminating(claim))

    async def _make_claim(self) -> bool:
        """Whether there is a claim now. None is made that no StorageClass would serve."""
        if await self._exists(_CLAIM):
            return True
        spec: Json = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": self._settings.size}},
        }
        if self._settings.storage_class:
            spec["storageClassName"] = self._settings.storage_class
        elif not any(map(_is_default, await self._client.list_or_none(_STORAGE_CLASS.path()) or ())):
            return False
        claim = _VOLUME_CLAIM.manifest(NAME, self._namespace, spec)
        await self._client.create(_VOLUME_CLAIM.path(self._namespace), claim)
        return True

    async def _restore(self, client: BackupClient) -> None:
        for place, url in self._urls.items():
            if place not in self._restored and await self._transfer(place, client.restore, url):
                self._restored.add(place)
                self._on_restored()
        needed = {*self._urls, *self._unreachable}
        if all(place in self._restored for place in self._list.locations if place in needed):
            self._end_restoring()

    def _end_restoring(self) -> None:
        if self.restoring:
            self.restoring = False
            self._on_restored()

    async def _save(self, client: BackupClient) -> None:
        async def save(place: BackupLocation, url: str) -> None:
            is_current = (place, url) == (self._saved_to, self._saved_url)
            if not (is_current and await client.save_changes(url)):
                self._saved_to = None
                await self._list.write([*self._list.locations, place])
                await client.save_all(url)
                log.info("the history is backed up on %s", place)
                self._saved_to, self._saved_url, self._next_review = place, url, 0

        for place in self._targets:
            url = self._urls.get(place)
            if url and place in self._restored and await self._transfer(place, partial(save, place), url):
                self._last_saved = time.monotonic()
                return
        if self._targets:
            self._saved_to = None
            await client.stop_logging()

    async def _delete_outdated(self, client: BackupClient) -> None:
        """Delete the copies whose content is now in a safer place."""
        if self._saved_to or self._settings.mode is BackupMode.RESTORE:
            for place in self._restored & {*self._list.locations} - {*self._targets}:
                if place in self._urls and await self._transfer(place, client.delete, self._urls[place]):
                    await self._list.write([other for other in self._list.locations if other != place])
                    self._next_review = 0

    async def _transfer(
        self, place: BackupLocation, action: Callable[[str], Awaitable[None]], url: str
    ) -> bool:
        """Whether it was done."""
        retry, now = self._retries.get(place, _Retry()), time.monotonic()
        if now < retry.not_before and url == retry.url:
            return False
        try:
            await action(url)
        except (GpuyardError, OSError) as error:
            if str(error) != retry.problem:
                log.warning("the history's backup on %s: %s", place, error)
            not_before = time.monotonic() + next(retry.pauses)
            self._retries[place] = _Retry(str(error), url, not_before, retry.pauses)
            self._last_settled, self._next_review = now, 0  # Its pod may have gone.
            return False
        self._retries.pop(place, None)
        return True


def _is_default(storage_class: Json) -> bool:
    annotations = storage_class["metadata"].get("annotations", {})
    return any(annotations.get(key) == "true" for key in _DEFAULT_CLASS)

"""Makes the history outlive the controller's pod, with no volume that could keep that pod from starting.

One copy is kept current: on a PersistentVolumeClaim if that works, or else on the controller's node. A copy
is added to the database before it is replaced or deleted, so one that is out of reach for a time is not lost.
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
from gpuyard.kube.control_loop import backoff_delays
from gpuyard.kube.kinds import NODE, POD, Kind, is_terminating
from gpuyard.kube.objects import GenericObject

log = logging.getLogger(__name__)

_VOLUME_CLAIM = Kind[GenericObject]("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
_STORAGE_CLASS = Kind[GenericObject]("storage.k8s.io/v1", "StorageClass", "storageclasses")
_DEFAULT_CLASS_ANNOTATIONS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
_CLAIM = BackupLocation("claim", NAME)

_POD_CHECK_SECONDS = 60
_MAX_RETRY_SECONDS = 600
_FINAL_SAVE_SECONDS = 2.5


@dataclass
class _Retry:
    """A failed transfer is repeated ever more slowly, since it may be of gigabytes."""

    problem: str = ""
    url: str = ""
    not_before: float = 0
    delays: Iterator[float] = field(default_factory=lambda: backoff_delays(_MAX_RETRY_SECONDS))


@dataclass(frozen=True)
class _Access:
    """The means to reach the backups, which are modelled on the controller's own pod."""

    controller_node: BackupLocation
    pods: BackupPods
    client: BackupClient


class BackupCopies:
    def __init__(
        self,
        client: Client,
        database: Database,
        settings: HistoryBackup,
        namespace: str,
        on_restore: Callable[[], None],
    ) -> None:
        self.restoring = True
        self._client = client
        self._database = database
        self._settings = settings
        self._namespace = namespace
        self._on_restore = on_restore
        self._has_policy = False
        self._list = BackupList(client, namespace)
        self._access: _Access | None = None
        self._targets: list[BackupLocation] = []
        """The locations that may hold the current copy, the best first."""
        self._urls: dict[BackupLocation, str] = {}
        self._unreachable: dict[BackupLocation, str] = {}
        """Why each other location that is needed has no URL."""
        self._retries: dict[BackupLocation, _Retry] = {}
        self._restored: set[BackupLocation] = set()
        self._saved_to: BackupLocation | None = None
        self._saved_url = ""
        self.start()

    def start(self) -> None:
        """Begin anew, since another replica may have led and written the backups meanwhile."""
        self.restoring = True
        self._restored = set()
        self._saved_to = None
        self._started = time.monotonic()
        self._restart_timers()

    async def stop(self) -> None:
        """Save the last changes, if that can be done quickly."""
        self.restoring = True
        if self._access and self._saved_to:
            with suppress(GpuyardError, OSError):
                async with asyncio.timeout(_FINAL_SAVE_SECONDS):
                    await self._access.client.save_changes(self._saved_url)

    async def restore_and_save(self, *, has_policy: bool) -> None:
        """Without a policy nothing is recorded, and the namespace may not admit a backup pod."""
        if has_policy != self._has_policy:
            self._has_policy = has_policy
            self._restart_timers()
        try:
            access = self._access = self._access or await self._make_access()
            if time.monotonic() >= self._next_pod_check:
                try:
                    await self._check_pods(access)
                except GpuyardError:
                    if not self._saved_to:  # A copy that is current stays so without the API server.
                        raise
            await self._restore(access.client)
        finally:
            if time.monotonic() - self._started > POD_START_SECONDS:
                self._end_restoring()
        if not self.restoring:
            await self._save(access.client)
            await self._delete_outdated(access.client)

    def unrestored(self) -> list[str]:
        """Return a sentence for each backup that has history which the database may lack."""
        if self.restoring:
            return ["The controller is restoring the history from its backup."]
        return [
            f"The history's backup on {location} has not been restored: {self._problem(location)}."
            for location in self._list.locations
            if location not in self._restored and self._problem(location)
        ]

    def condition(self, last_failure: str | None) -> ConditionResult | None:
        """Return the condition `HistoryPersistent`, or None while a backup pod has its time to start."""
        if self._saved_to:
            message = f"the history and the outbox are backed up on {self._saved_to}"
            if self._saved_to != _CLAIM:
                why = self._problem(_CLAIM) or "the cluster has no default StorageClass"
                message += f", and would be lost with it; no volume is used, since {why}"
            return ConditionResult("True", "BackedUp", message)
        if time.monotonic() - self._last_saved < POD_START_SECONDS:
            return None
        problems = [f"{target}: {self._problem(target)}" for target in self._targets if self._problem(target)]
        cause = "; ".join(problems) or last_failure
        if not cause:
            return None
        message = f"what is recorded now would be lost with the controller's pod; {cause}"
        return ConditionResult("False", "BackupFailing", message)

    def _restart_timers(self) -> None:
        self._last_saved = time.monotonic()
        self._last_all_reachable = time.monotonic()
        self._next_pod_check = 0.0

    def _problem(self, location: BackupLocation) -> str | None:
        return self._unreachable.get(location) or self._retries.get(location, _Retry()).problem

    async def _make_access(self) -> _Access:
        controller = await self._client.get(POD.path(self._namespace, self._settings.pod_name))
        pods = BackupPods(self._client, self._settings, self._namespace, controller)
        node = BackupLocation("node", controller["spec"]["nodeName"])
        return _Access(node, pods, BackupClient(self._database, pods.token))

    async def _check_pods(self, access: _Access) -> None:
        """Find out which locations there are, and keep a pod for each that is needed."""
        now = time.monotonic()
        # The longer a location has been out of reach, the less often it is checked.
        self._next_pod_check = now + min((now - self._last_all_reachable) / 10, _POD_CHECK_SECONDS)
        await self._list.read()
        existing = [location for location in self._list.locations if await self._exists(location)]
        # A node that has gone may come back with its copy, so it stays listed unless that has been restored.
        await self._list.write(
            [
                location
                for location in self._list.locations
                if location in existing or location not in self._restored
            ]
        )
        targets = []
        claim_problem = {}
        if self._settings.mode is BackupMode.ON and (self._has_policy or self._saved_to):
            try:
                if await self._ensure_claim():
                    targets.append(_CLAIM)
            except GpuyardError as error:
                claim_problem[_CLAIM] = str(error)
            claim_works = self._saved_to == _CLAIM or (self.restoring and _CLAIM in existing)
            if not (targets and claim_works):
                targets.append(access.controller_node)
        self._urls, unreachable = await access.pods.run_only(list(dict.fromkeys([*existing, *targets])))
        self._targets = targets
        self._unreachable = unreachable | claim_problem
        if not self._unreachable:
            self._last_all_reachable = now
            self._next_pod_check = now + _POD_CHECK_SECONDS

    async def _exists(self, location: BackupLocation) -> bool:
        if location.kind == "node":
            return bool(await self._client.get_or_none(NODE.path(name=location.name)))
        claim = await self._client.get_or_none(_VOLUME_CLAIM.path(self._namespace, location.name))
        return bool(claim and not is_terminating(claim))

    async def _ensure_claim(self) -> bool:
        """Return whether the claim exists now. It is not created if no StorageClass would serve it."""
        if await self._exists(_CLAIM):
            return True
        spec: Json = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": self._settings.size}},
        }
        if self._settings.storage_class:
            spec["storageClassName"] = self._settings.storage_class
        elif not any(map(_is_default_class, await self._client.list_or_none(_STORAGE_CLASS.path()) or ())):
            return False
        claim = _VOLUME_CLAIM.manifest(NAME, self._namespace, spec)
        await self._client.create(_VOLUME_CLAIM.path(self._namespace), claim)
        return True

    async def _restore(self, client: BackupClient) -> None:
        for location, url in self._urls.items():
            if location not in self._restored and await self._transfer(location, client.restore, url):
                self._restored.add(location)
                self._on_restore()
        needed = {*self._urls, *self._unreachable}
        if all(location in self._restored for location in self._list.locations if location in needed):
            self._end_restoring()

    def _end_restoring(self) -> None:
        if self.restoring:
            self.restoring = False
            self._on_restore()

    async def _save(self, client: BackupClient) -> None:
        """Bring the copy up to date in the best location that works."""
        for location in self._targets:
            url = self._urls.get(location)
            if not url or location not in self._restored:
                continue
            if await self._transfer(location, partial(self._save_to, client, location), url):
                self._last_saved = time.monotonic()
                return
        if self._targets:
            self._saved_to = None
            await client.stop_logging()

    async def _save_to(self, client: BackupClient, location: BackupLocation, url: str) -> None:
        if location == self._saved_to and url == self._saved_url and await client.save_changes(url):
            return
        self._saved_to = None
        await self._list.write([*self._list.locations, location])
        await client.save_all(url)
        log.info("the history is backed up on %s", location)
        self._saved_to = location
        self._saved_url = url
        self._next_pod_check = 0

    async def _delete_outdated(self, client: BackupClient) -> None:
        """Delete the copies whose content is now in a safer place."""
        if not (self._saved_to or self._settings.mode is BackupMode.RESTORE):
            return
        outdated = self._restored.intersection(self._list.locations).difference(self._targets)
        for location in outdated:
            if location in self._urls and await self._transfer(location, client.delete, self._urls[location]):
                await self._list.write([other for other in self._list.locations if other != location])
                self._next_pod_check = 0

    async def _transfer(
        self, location: BackupLocation, action: Callable[[str], Awaitable[None]], url: str
    ) -> bool:
        """Run `action` unless the location is in a back-off, and return whether it succeeded."""
        retry = self._retries.get(location, _Retry())
        now = time.monotonic()
        if now < retry.not_before and url == retry.url:
            return False
        try:
            await action(url)
        except (GpuyardError, OSError) as error:
            if str(error) != retry.problem:
                log.warning("the history's backup on %s: %s", location, error)
            not_before = time.monotonic() + next(retry.delays)
            self._retries[location] = _Retry(str(error), url, not_before, retry.delays)
            # The location's pod may have gone.
            self._last_all_reachable = now
            self._next_pod_check = 0
            return False
        self._retries.pop(location, None)
        return True


def _is_default_class(storage_class: GenericObject) -> bool:
    annotations = storage_class["metadata"].get("annotations", {})
    return any(annotations.get(key) == "true" for key in _DEFAULT_CLASS_ANNOTATIONS)

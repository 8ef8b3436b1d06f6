"""Finds out why the API server rejects the pods of our DaemonSets. Only the DaemonSets' Events say so."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.objects import DaemonSet, Event

log = logging.getLogger(__name__)

FAILED_CREATE = "FailedCreate"

_SUCCESSFUL_CREATE = "SuccessfulCreate"
# An Event may be stored some time after the DaemonSet's status has changed, and Events are not watched.
_EVENT_DELAY_SECONDS = 20
_POLL_SECONDS = 2
_MAX_NAMED = 3
_MAX_EVENT_CHARACTERS = 600
# The Event has no field that names the admission plugin, so only its text can select this advice.
_QUOTA_ERROR = "insufficient quota to match these scopes"
_QUOTA_ADVICE = (
    "The namespace needs a ResourceQuota for that priority class. "
    "The chart creates one in any namespace except default, unless its value priorityQuota is false"
)


@dataclass(frozen=True)
class PodRejection:
    daemon_set: DaemonSet
    message: str


class PodRejectionFinder:
    def __init__(self, client: Client, namespace: str, trigger_after: Callable[[float], None]) -> None:
        """`trigger_after` is called to have `find` run again in that many seconds."""
        self._client = client
        self._events_path = kinds.EVENT.path(namespace)
        self._trigger_after = trigger_after
        self._versions: set[str] = set()
        self._changed_at = 0.0

    async def find(self, daemon_sets: Sequence[DaemonSet]) -> list[PodRejection]:
        """Return the current rejections. No request is sent while every DaemonSet has all of its pods."""
        incomplete = list(filter(_lacks_pods, daemon_sets))
        if not incomplete:
            return []
        versions = {item["metadata"]["resourceVersion"] for item in incomplete}
        if versions != self._versions:
            self._versions = versions
            self._changed_at = time.monotonic()
        if time.monotonic() - self._changed_at < _EVENT_DELAY_SECONDS:
            self._trigger_after(_POLL_SECONDS)
        query = {"fieldSelector": f"involvedObject.kind={kinds.DAEMON_SET.name}"}
        try:
            events = await self._client.list_or_none(self._events_path, query) or []
        except ApiError as error:
            if error.retryable:
                raise
            log.debug("cannot list Events to tell whether pods are rejected: %s", error)
            return []
        rejections = (last_rejection(item, events) for item in incomplete)
        return [rejection for rejection in rejections if rejection]


def last_rejection(daemon_set: DaemonSet, events: Sequence[Event]) -> PodRejection | None:
    """Return the last rejection, unless a pod has been created since. An Event outlives its cause."""
    attempts = [
        event
        for event in events
        if event["involvedObject"].get("uid") == daemon_set["metadata"]["uid"]
        and event.get("reason") in (FAILED_CREATE, _SUCCESSFUL_CREATE)
    ]

    def order(event: Event) -> tuple[str, bool]:
        # Times are in whole seconds. Within one, a rejection comes last, as it ends the DaemonSet's batch.
        return event.get("lastTimestamp") or "", event["reason"] == FAILED_CREATE

    last = max(attempts, key=order, default=None)
    if not last or last["reason"] != FAILED_CREATE:
        return None
    return PodRejection(daemon_set, last.get("message", "")[:_MAX_EVENT_CHARACTERS])


def with_rejections(
    result: ConditionResult | None, rejections: Sequence[PodRejection]
) -> ConditionResult | None:
    """Add the rejections to a condition. A condition that is already an error keeps its reason."""
    if not rejections:
        return result
    message = "; ".join(
        f"the DaemonSet {rejection.daemon_set['metadata']['name']} cannot create pods: {rejection.message}"
        for rejection in rejections[:_MAX_NAMED]
    )
    if _QUOTA_ERROR in message:
        message += f". {_QUOTA_ADVICE}"
    if result and result.is_error:
        return ConditionResult(result.status, result.reason, f"{result.message}; {message}")
    return ConditionResult("False", FAILED_CREATE, message)


def _lacks_pods(daemon_set: DaemonSet) -> bool:
    """During a rolling update the old pods stay, and it is their replacements that may be rejected."""
    status = daemon_set.get("status", {})
    if daemon_set["spec"]["updateStrategy"]["type"] == "RollingUpdate":
        created = status.get("updatedNumberScheduled", 0)
    else:
        created = status.get("currentNumberScheduled", 0)
    return created < status.get("desiredNumberScheduled", 0)

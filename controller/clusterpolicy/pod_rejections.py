"""Finds out why the API server refuses the pods of our DaemonSets. Only their Events say so."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError

log = logging.getLogger(__name__)

FAILED_CREATE = "FailedCreate"

_SUCCESSFUL_CREATE = "SuccessfulCreate"
# An Event may be stored after the DaemonSet's status, and we have no watch on Events.
_EVENT_DELAY_SECONDS = 20
_POLL_SECONDS = 2
_MAX_NAMED = 3
_MAX_EVENT_CHARACTERS = 600
_QUOTA_ERROR = "insufficient quota to match these scopes"
_QUOTA_ADVICE = (
    "The namespace needs a ResourceQuota for that priority class, "
    "which the chart makes in any namespace but default (its value priorityQuota)"
)


@dataclass(frozen=True)
class PodRejection:
    daemon_set: Json
    message: str


class PodRejectionFinder:
    def __init__(self, client: Client, namespace: str, wake_in: Callable[[float], None]) -> None:
        self._client = client
        self._events_path = kinds.EVENT.path(namespace)
        self._wake_in = wake_in
        self._versions: set[str] = set()
        self._changed_at = 0.0

    async def find(self, daemon_sets: Sequence[Json]) -> list[PodRejection]:
        """It sends no request while every DaemonSet has all of its pods."""
        if not (incomplete := list(filter(_lacks_pods, daemon_sets))):
            return []
        if (versions := {item["metadata"]["resourceVersion"] for item in incomplete}) != self._versions:
            self._versions, self._changed_at = versions, time.monotonic()
        if time.monotonic() - self._changed_at < _EVENT_DELAY_SECONDS:
            self._wake_in(_POLL_SECONDS)
        query = {"fieldSelector": f"involvedObject.kind={kinds.DAEMON_SET.name}"}
        try:
            events = await self._client.list_or_none(self._events_path, query) or []
        except ApiError as error:
            if error.retryable:
                raise
            log.debug("cannot tell whether pods are refused: %s", error)
            return []
        return [refusal for item in incomplete if (refusal := last_rejection(item, events))]


def last_rejection(daemon_set: Json, events: Sequence[Json]) -> PodRejection | None:
    """It is None if the DaemonSet has made a pod since, because an Event outlives its cause."""
    attempts = [
        event
        for event in events
        if event["involvedObject"].get("uid") == daemon_set["metadata"]["uid"]
        and event.get("reason") in (FAILED_CREATE, _SUCCESSFUL_CREATE)
    ]
    # Times are in whole seconds. Within one, a refusal comes last: it ends the DaemonSet's batch.
    last = max(
        attempts, key=lambda e: (e.get("lastTimestamp") or "", e["reason"] == FAILED_CREATE), default={}
    )
    if last.get("reason") != FAILED_CREATE:
        return None
    return PodRejection(daemon_set, last.get("message", "")[:_MAX_EVENT_CHARACTERS])


def with_rejections(
    verdict: ConditionResult | None, refusals: Sequence[PodRejection]
) -> ConditionResult | None:
    """A verdict that already names an error keeps its reason."""
    if not refusals:
        return verdict
    sentences = [
        f"the DaemonSet {refusal.daemon_set['metadata']['name']} cannot make its pods: {refusal.message}"
        for refusal in refusals[:_MAX_NAMED]
    ]
    message = "; ".join(sentences)
    if _QUOTA_ERROR in message:
        message += f". {_QUOTA_ADVICE}"
    if verdict and verdict.is_error:
        return ConditionResult(verdict.status, verdict.reason, f"{verdict.message}; {message}")
    return ConditionResult("False", FAILED_CREATE, message)


def _lacks_pods(daemon_set: Json) -> bool:
    """During an update the old pods stay, and it is their replacements that may be refused."""
    status = daemon_set.get("status", {})
    replaces_pods = daemon_set["spec"]["updateStrategy"]["type"] == "RollingUpdate"
    made = status.get("updatedNumberScheduled" if replaces_pods else "currentNumberScheduled", 0)
    return bool(made < status.get("desiredNumberScheduled", 0))

"""Evicts through the API that honours PodDisruptionBudgets, and only the pods that `kubectl drain` would."""

from collections import Counter
from dataclasses import dataclass
from http import HTTPStatus
from typing import Self

from gpuyard.api.eviction import EvictionRules
from gpuyard.controller.disruption.gpu_pods import GpuConsumer
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.pods import eviction_blocker, missing_eviction_settings
from gpuyard.runtime.events import EventRecorder, node_reference

TERMINATING = "ending"

_MAX_STATE = 1024
_MAX_REMEMBERED = 10_000


@dataclass(frozen=True)
class EvictionPermission:
    force: bool = False
    delete_empty_dir: bool = False
    section: str = ""
    """The path of the section that has these two fields, so that a message can name them."""

    @classmethod
    def of(cls, rules: EvictionRules, section: str) -> Self:
        return cls(rules.force, rules.delete_empty_dir, section)

    def refusal(self, occupant: GpuConsumer) -> str | None:
        """Returns why the pod must not be evicted."""
        if not (pod := occupant.living_pod):
            return None
        return eviction_blocker(
            pod, force=self.force, delete_empty_dir=self.delete_empty_dir, section=self.section
        )

    def missing(self, occupant: GpuConsumer) -> list[str]:
        """Returns the settings that would allow the pod's eviction."""
        pod = occupant.living_pod
        return (
            missing_eviction_settings(pod, force=self.force, delete_empty_dir=self.delete_empty_dir)
            if pod
            else []
        )


class Drainer:
    def __init__(self, client: Client, events: EventRecorder) -> None:
        self.counts: Counter[str] = Counter()
        """By cause."""
        self._client = client
        self._events = events
        self._reported: dict[tuple[str, str, str], None] = {}

    async def evict(
        self,
        node: str,
        occupant: GpuConsumer,
        cause: str,
        permission: EvictionPermission,
        *,
        dry_run: bool = False,
    ) -> str:
        """Returns ENDING, or why the pod is not. Call again until the pod has gone."""
        if not (pod := occupant.living_pod):
            return TERMINATING
        if refusal := permission.refusal(occupant):
            self.report_blocked(node, occupant, cause, refusal)
            return refusal
        metadata = pod["metadata"]
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {key: metadata[key] for key in ("namespace", "name")},
            "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
        }
        path = f"{POD.path(metadata['namespace'], metadata['name'])}/eviction"
        try:
            await self._client.create(path, body, dry_run=dry_run)
        except ApiError as error:
            gone = error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
            return (
                TERMINATING
                if gone
                else str(error).partition(f"{error.status}: ")[2][:_MAX_STATE] or "no answer"
            )
        if not dry_run:
            self.counts[cause] += 1
            place = ", ".join(sorted(occupant.slots)) or "the node"
            message = f"evicted {occupant.name} from {place} ({cause})"
            self._events.normal("GPUPodEvicted", message, node_reference(node))
        return TERMINATING

    def report_blocked(self, node: str, occupant: GpuConsumer, cause: str, refusal: str) -> None:
        """Makes one Event for a pod and a reason, though the eviction is tried every few seconds."""
        key = occupant.pod["metadata"]["uid"] if occupant.pod else occupant.name, cause, refusal
        if key in self._reported:
            return
        self._reported[key] = None
        if len(self._reported) > _MAX_REMEMBERED:
            del self._reported[next(iter(self._reported))]
        message = f"{occupant.name} is not evicted ({cause}): {refusal}"
        self._events.warning("GPUEvictionBlocked", message, node_reference(node))

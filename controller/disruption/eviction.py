"""Evicts through the API that honours PodDisruptionBudgets."""

from collections import Counter
from http import HTTPStatus

from gpuyard.controller.disruption.occupants import Occupant
from gpuyard.daemon.events import Events, about_node
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD, is_deleted

ENDING = "ending"

_MAX_STATE = 1024


class Evictor:
    def __init__(self, client: Client, events: Events) -> None:
        self.counts: Counter[str] = Counter()
        """By cause."""
        self._client = client
        self._events = events

    async def evict(self, node: str, occupant: Occupant, cause: str) -> str:
        """ENDING, or why it is not. Call again until the pod has gone."""
        if not occupant.pod or is_deleted(occupant.pod):
            return ENDING
        metadata = occupant.pod["metadata"]
        if "kubernetes.io/config.mirror" in metadata.get("annotations", {}):
            return "it is a static pod, which only its node's configuration removes"
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {key: metadata[key] for key in ("namespace", "name")},
            "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
        }
        try:
            await self._client.create(f"{POD.path(metadata['namespace'], metadata['name'])}/eviction", body)
        except ApiError as error:
            gone = error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
            return (
                ENDING if gone else str(error).partition(f"{error.status}: ")[2][:_MAX_STATE] or "no answer"
            )
        self.counts[cause] += 1
        message = f"evicted {occupant.name} from {', '.join(sorted(occupant.slots)) or 'the node'} ({cause})"
        self._events.note("GPUPodEvicted", message, about_node(node))
        return ENDING

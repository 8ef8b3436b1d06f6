"""Evicts pods for cordons, for faults and for maintenance.

It uses the Eviction API, which honours PodDisruptionBudgets, and evicts only the pods that `kubectl drain`
would.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import NamedTuple, Self

from gpuyard.api.eviction import EvictionRules
from gpuyard.api.labels import PART_LABEL, VALIDATION_PART
from gpuyard.api.pod_events import ADVICE, PodEventReason
from gpuyard.controller.disruption.budget import Cause
from gpuyard.controller.framework.context import Context
from gpuyard.domain.digest import digest
from gpuyard.domain.text import join_truncated
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import controller_kinds, eviction_blocker, missing_eviction_settings
from gpuyard.runtime.events import node_reference, pod_reference

_MAX_BLOCKER = 1024
_MAX_REPORTED = 10_000
_MAX_NAMED_GPUS = 8
_MAX_NAMED_FAULTS = 2
_MAX_FAULT_LENGTH = 200
_WHY_EVICTED = {
    Cause.DRAIN: "an administrator is draining the GPU",
    Cause.UNHEALTHY: "the GPU is unhealthy",
    Cause.MAINTENANCE: "the node or its GPUs need maintenance, such as a reset, a reboot or a new driver",
}


@dataclass(frozen=True)
class DrainOptions:
    """Which pods a drain may evict, and how long they have."""

    timeout_seconds: int = 0
    """0 waits for ever."""
    evicts: bool = True
    """If false, the drain only waits for the pods to end."""
    force: bool = False
    delete_empty_dir: bool = False
    section: str = ""
    """The path under which the user sets `force` and `deleteEmptyDir`, so that a message can name them."""
    skipped_namespaces: Collection[str] = ()
    """The pods in these namespaces are waited for, and never evicted."""
    selector: str = ""
    """A drain of the whole node takes only the pods that match this label selector."""
    skip_label: str | None = None
    """A drain of the whole node leaves out the pods on which this label is `true`."""

    def allowing(self, rules: EvictionRules, section: str) -> Self:
        return replace(self, force=rules.force, delete_empty_dir=rules.delete_empty_dir, section=section)

    def refusal(self, consumer: GpuConsumer) -> str | None:
        """Return why the pod must not be evicted."""
        pod = consumer.living_pod
        if not pod:
            return None
        return eviction_blocker(
            pod, force=self.force, delete_empty_dir=self.delete_empty_dir, section=self.section
        )

    def missing_settings(self, consumer: GpuConsumer) -> list[str]:
        """Return the settings that would allow the pod's eviction."""
        pod = consumer.living_pod
        if not pod:
            return []
        return missing_eviction_settings(pod, force=self.force, delete_empty_dir=self.delete_empty_dir)

    def only_waits_for(self, pod: Pod) -> bool:
        return not self.evicts or pod["metadata"]["namespace"] in self.skipped_namespaces


class Eviction(NamedTuple):
    """How far a drain is with one pod."""

    consumer: GpuConsumer
    blocker: str | None = None
    """Why the pod is not terminating. It is None if the pod is, or would be after a dry run."""


class Drainer:
    def __init__(self, context: Context) -> None:
        self.evictions: Counter[str] = Counter()
        """How many pods have been evicted, by cause."""
        self._client = context.client
        self._events = context.events
        self._physical_gpus = context.cache.physical_gpus
        self._namespace = context.installation.namespace
        self._reported: dict[tuple[str, str, str], None] = {}
        """The pods and reasons that have had an Event, oldest first."""

    async def drain(
        self,
        node: str,
        consumers: Iterable[GpuConsumer],
        cause: Cause,
        options: DrainOptions,
        *,
        dry_run: bool = False,
        timed_out: bool = False,
    ) -> list[Eviction]:
        """Evict each pod that `options` allow. Call this again until the pods have gone.

        Once a drain has `timed_out`, it evicts nothing more, and only says which pods are left.
        """
        evictions = []
        for consumer in consumers:
            pod = consumer.living_pod
            refusal = options.refusal(consumer)
            if not pod:
                blocker = "it is still there" if timed_out else None
            elif options.only_waits_for(pod) or self.is_validation_pod(pod):
                blocker = "it is waited for, and not evicted"
            elif timed_out:
                blocker = refusal or "it is still there"
            elif refusal:
                self.report_blocked(node, consumer, cause, refusal)
                blocker = refusal
            else:
                blocker = await self._evict(node, consumer, pod, cause, dry_run=dry_run)
            evictions.append(Eviction(consumer, blocker))
        return evictions

    def is_drained_with_node(self, pod: Pod, options: DrainOptions) -> bool:
        """A drain of the whole node leaves gpuyard's own pods, DaemonSets' pods and static pods."""
        metadata = pod["metadata"]
        if metadata["namespace"] == self._namespace:
            return False
        if options.skip_label and metadata.get("labels", {}).get(options.skip_label) == "true":
            return False
        return {"DaemonSet", "Node"}.isdisjoint(controller_kinds(pod))

    def is_validation_pod(self, pod: Pod) -> bool:
        """No drain evicts such a pod: it may test an out-of-service GPU on purpose, and ends by itself."""
        metadata = pod["metadata"]
        return (
            metadata["namespace"] == self._namespace
            and metadata.get("labels", {}).get(PART_LABEL) == VALIDATION_PART
        )

    def report_blocked(self, node: str, consumer: GpuConsumer, cause: Cause, refusal: str) -> None:
        """Record one Event for each pod and reason, although the eviction is tried every few seconds."""
        key = consumer.pod["metadata"]["uid"] if consumer.pod else consumer.name, cause, refusal
        if key in self._reported:
            return
        self._reported[key] = None
        if len(self._reported) > _MAX_REPORTED:
            del self._reported[next(iter(self._reported))]
        message = f"{consumer.name} is not evicted ({cause}): {refusal}"
        self._events.warning("GPUEvictionBlocked", message, node_reference(node))

    async def _evict(
        self, node: str, consumer: GpuConsumer, pod: Pod, cause: Cause, *, dry_run: bool
    ) -> str | None:
        """Return the API server's reason if it refuses, as it does for a PodDisruptionBudget."""
        metadata = pod["metadata"]
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": metadata["namespace"], "name": metadata["name"]},
            "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
        }
        path = f"{POD.path(metadata['namespace'], metadata['name'])}/eviction"
        try:
            await self._client.create(path, body, dry_run=dry_run)
        except ApiError as error:
            # A conflict means that another pod has the name now.
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                return None
            return error.server_message[:_MAX_BLOCKER] or "the API server did not answer the eviction"
        if not dry_run:
            self.evictions[cause] += 1
            source = ", ".join(sorted(consumer.pci_addresses)) or "the node"
            message = f"evicted {consumer.name} from {source} ({cause})"
            self._events.normal("GPUPodEvicted", message, node_reference(node))
            reason = PodEventReason.EVICTED
            message = f"{self._explain_eviction(node, consumer, cause)} {ADVICE[reason]}"
            subject = pod_reference(consumer.name, metadata["uid"])
            self._events.queue_warning_once(reason, message, subject, digest(metadata["uid"], reason))
        return None

    def _explain_eviction(self, node: str, consumer: GpuConsumer, cause: Cause) -> str:
        """The pod's owner reads this, so it does not quote a cordon's reason, which may name anybody."""
        addresses = sorted(consumer.pci_addresses)
        source = f"GPU {join_truncated(addresses, _MAX_NAMED_GPUS)} of {node}" if addresses else node
        sentences = [f"gpuyard evicted the pod from {source}, because {_WHY_EVICTED[cause]}."]
        faults = [
            f"GPU {view.gpu.address} has a fault: {view.reported_faults[0].message[:_MAX_FAULT_LENGTH]}."
            for view in self._physical_gpus.values()
            if view.node == node and view.reported_faults and view.gpu and view.gpu.address in addresses
        ]
        return " ".join(sentences + sorted(faults)[:_MAX_NAMED_FAULTS])

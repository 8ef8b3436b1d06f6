"""Looks up the pods that have GPUs, puts them in the node's state, and has them annotated."""

import time
from functools import partial

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.kube.claims import ClaimPodResolver
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop, FatalError, redact_problem
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ClaimKey, PodDevice, PreparedClaim
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.pods.annotator import PodAnnotator
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution, devices_annotations, pod_devices
from gpuyard.kubeletplugin.pods.lister import kubelet_access, pod_lister
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder

_NO_KUBELET = "no kubelet has run here; check --kubelet-root"
_PREPARE_DEBOUNCE_SECONDS = 0.1


class PodTracker:
    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        client: Client,
        events: EventRecorder,
        pod_resources: PodResources,
        attribution: GpuAttribution,
    ) -> None:
        self.failures = 0
        self.consecutive_failures = 0
        self._config = settings.config
        self._interval = settings.inventory.pod_interval
        self._store = store
        self._client = client
        self._events = events
        self._kubelet_loop = pod_resources.loop
        self._attribution = attribution
        self._annotator = PodAnnotator(client, events)
        self._list_pods = pod_lister(settings, client)
        self._listing_problem: str | None = None
        self._unlisted_by_claim: dict[ClaimKey, frozenset[PodDevice]] = {}
        self._some_pod_may_be_annotated = self._config.pod_annotation
        self._failure_counted_at = float("-inf")
        # Changes trigger the loop. The interval only repairs an annotation that somebody has edited, which
        # is not worth a request to the API server from every node.
        interval = self._interval if kubelet_access(settings) else None
        self.loop = ControlLoop(
            "pod annotations", self._reconcile, interval, longest_wait=client.timeout * 10
        )
        store.subscribe(self.loop.trigger, lambda state: (state.is_leader, state.usage))
        # These change in the middle of preparing a claim, for which a pod waits, so the loop runs afterwards.
        store.subscribe(
            partial(self.loop.trigger_after, _PREPARE_DEBOUNCE_SECONDS),
            lambda state: (state.gpus, state.claims),
        )

    def problem(self) -> str | None:
        """Return what the readiness probe shows, once the loop has failed too often in a row."""
        problem = self.loop.problem
        if not problem or self.consecutive_failures < self._config.max_annotation_failures:
            return None
        # Any pod can read the probe. Only a failure to list the node's pods is sure to name none of them.
        if problem not in (self._listing_problem, self._kubelet_loop.problem, _NO_KUBELET):
            problem = redact_problem(problem)
        return f"{self.loop.name}: {problem}"

    async def consumers(self) -> Json:
        """Ask the kubelet which pods have which GPUs right now. A drain is over when there are none."""
        await self._kubelet_loop.run_and_wait()
        state = self._store.state
        if not (state.usage and state.scanned):
            raise GpuyardError(self._kubelet_loop.problem or "it does not know the node's pods and GPUs yet")
        consumers = [
            {
                "slot": gpu.parent or gpu.address,
                "pod": device.pod,
                "resource": device.resource,
                "device": device.device,
            }
            for device, gpu in self._attribution.gpus_in_use(state)
        ]
        return {"holders": consumers}

    async def _reconcile(self) -> None:
        state = self._store.state
        if not (state.is_leader and state.scanned and any(state.gpus.values())):
            return
        try:
            await self._update_pods()
        except GpuyardError as error:
            if self._config.pod_annotation:
                self._count_failure(error)
            if isinstance(error, ApiError) and not error.retryable:
                self.loop.requeue_after(self._interval)
            raise
        self.consecutive_failures = 0
        self._failure_counted_at = float("-inf")

    def _count_failure(self, error: GpuyardError) -> None:
        """Count one failure in each interval, as NVSentinel's collector does. Our retries are quicker."""
        if time.monotonic() - self._failure_counted_at < self._interval:
            return
        self._failure_counted_at = time.monotonic()
        self.failures += 1
        self.consecutive_failures += 1
        if self.consecutive_failures < self._config.max_annotation_failures:
            return
        message = f"Pod device mapper failed {self.consecutive_failures} times in a row: {error}"
        # NVSentinel's collector exits at this point. In any other mode, pods depend on this process.
        if self._store.state.mode is Mode.NONE:
            raise FatalError(message)
        if self.consecutive_failures == self._config.max_annotation_failures:
            self._events.warning("PodAnnotationFailing", message)

    async def _update_pods(self) -> None:
        if not self._store.state.usage:
            await self._kubelet_loop.run_and_wait()
        if not self._store.state.usage:
            raise GpuyardError(self._kubelet_loop.problem or _NO_KUBELET)
        self._store.update(unlisted_devices=await self._unlisted_devices(self._store.state))
        state = self._store.state
        if not (pod_devices(state) or self._some_pod_may_be_annotated):
            return
        try:
            pods = await self._list_pods()
        except GpuyardError as error:
            self._listing_problem = str(error)
            raise
        if self._store.state.usage != state.usage:
            return  # A name may now be another pod's. The change has already triggered the next run.
        self._store.update(
            pods={device.pod: pods[device.pod] for device in pod_devices(state) if device.pod in pods}
        )
        if self._config.pod_annotation:
            wanted = devices_annotations(state, self._attribution)
            self._some_pod_may_be_annotated = True
            await self._annotator.annotate(pods, wanted)
            self._some_pod_may_be_annotated = bool(wanted)

    async def _unlisted_devices(self, state: NodeState) -> frozenset[PodDevice]:
        """Return the devices of the prepared claims that the kubelet does not list.

        It lists no claim that only an init container has, and no pod that was force-deleted.
        """
        prepared = {claim.key for claim in state.claims}
        self._unlisted_by_claim = {
            key: devices for key, devices in self._unlisted_by_claim.items() if key in prepared
        }
        resolver = ClaimPodResolver(self._client, self._store.name)
        for claim in state.claims:
            if state.usage and claim.key in state.usage.claims:
                self._unlisted_by_claim[claim.key] = frozenset()
            elif (
                claim.key not in self._unlisted_by_claim and claim.occupied and claim.namespace and claim.name
            ):
                pods = claim.pods or await self._reserved_pods(claim, resolver)
                self._unlisted_by_claim[claim.key] = frozenset(
                    PodDevice(f"{claim.namespace}/{pod}", claim.driver, device)
                    for pod in pods
                    for device in claim.occupied
                )
        return frozenset().union(*self._unlisted_by_claim.values())

    async def _reserved_pods(self, prepared: PreparedClaim, resolver: ClaimPodResolver) -> list[str]:
        """Look up the pods of a claim that is reserved for a PodGroup, or that an earlier agent prepared."""
        claim = await resourceclaim.fetch(self._client, prepared.namespace or "", prepared.name or "")
        if not claim or claim["metadata"]["uid"] != prepared.uid:
            return []
        return await resolver.pod_names(claim)

"""Learns who the pods with GPUs are, and annotates them."""

import time
from collections.abc import Mapping
from http import HTTPStatus

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import Mode
from gpuyard.api.nvsentinel import DEVICES_ANNOTATION
from gpuyard.kube.claims import ClaimPodResolver
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop, FatalError, redact_problem
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import POD
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ClaimKey, PodDevice, PodInfo, PreparedClaim
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.pods import attribution, lister
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.runtime.events import EventRecorder

_NO_KUBELET = "no kubelet has run here; check --kubelet-root"


class PodTracker:
    def __init__(
        self,
        settings: Settings,
        node: StateStore,
        client: Client,
        events: EventRecorder,
        pods: PodResources,
        attribution: attribution.GpuAttribution,
    ) -> None:
        self.failures = self.consecutive_failures = 0
        self._settings = settings.inventory
        self._node_name = settings.node_name
        self._node = node
        self._client = client
        self._events = events
        self._kubelet = pods.loop
        self._attribution = attribution
        self._refused: set[str] = set()
        self._list = lister.pod_lister(settings, client)
        self._listing_problem: str | None = None
        self._reserved: dict[ClaimKey, frozenset[PodDevice]] = {}
        self._may_be_annotated = self._settings.pod_annotation
        self._counted = float("-inf")
        # Every change wakes us. Looking unasked only mends an annotation that somebody has edited.
        interval = self._settings.pod_interval if lister.kubelet_access(settings) else None
        self.loop = ControlLoop("pod annotations", self._attempt, interval, longest_wait=client.timeout * 10)
        node.subscribe(self.loop.trigger, lambda state: (state.is_leader, state.usage))
        # Not at once: these change in the middle of a prepare, for which a pod waits.
        node.subscribe(lambda: self.loop.trigger_after(0.1), lambda state: (state.gpus, state.claims))

    def problem(self) -> str | None:
        """Only once it has lasted."""
        lasting = self.consecutive_failures >= self._settings.max_failures
        if not (lasting and (problem := self.loop.problem)):
            return None
        # Any pod can read this. Only a failure to list the node's pods is sure to name none of them.
        return (
            f"{self.loop.name}: {problem if problem in self._public_problems() else redact_problem(problem)}"
        )

    def _public_problems(self) -> tuple[str | None, ...]:
        return self._listing_problem, self._kubelet.problem, _NO_KUBELET

    async def consumers(self) -> Json:
        """As the kubelet has them now: a drain is over when this has none."""
        await self._kubelet.run_and_wait()
        if not ((state := self._node.state).usage and state.scanned):
            raise GpuyardError(self._kubelet.problem or "it does not know the node's pods and GPUs yet")
        held = self._attribution.gpus_in_use(state)
        return {"holders": [{"slot": gpu.parent or gpu.address, **vars(use)} for use, gpu in held]}

    async def _attempt(self) -> None:
        state = self._node.state
        if not (state.is_leader and state.scanned and any(state.gpus.values())):
            return
        try:
            await self._look()
        except GpuyardError as error:
            if self._settings.pod_annotation:
                self._count(error)
            if isinstance(error, ApiError) and not error.retryable:
                self.loop.requeue_after(self._settings.pod_interval)
            raise
        self.consecutive_failures, self._counted = 0, float("-inf")

    def _count(self, error: GpuyardError) -> None:
        """Retries are quick, so only one in each interval counts."""
        if time.monotonic() - self._counted < self._settings.pod_interval:
            return
        self._counted = time.monotonic()
        self.failures, self.consecutive_failures = self.failures + 1, self.consecutive_failures + 1
        if self.consecutive_failures < self._settings.max_failures:
            return
        message = f"Pod device mapper failed {self.consecutive_failures} times in a row: {error}"
        if self._node.state.mode is Mode.NONE:  # In any other mode, pods depend on this process.
            raise FatalError(message)
        if self.consecutive_failures == self._settings.max_failures:
            self._events.warning("PodAnnotationFailing", message)

    async def _look(self) -> None:
        if not self._node.state.usage:
            await self._kubelet.run_and_wait()
        if not self._node.state.usage:
            raise GpuyardError(self._kubelet.problem or _NO_KUBELET)
        self._node.update(unlisted_devices=await self._unlisted(self._node.state))
        state = self._node.state
        if not (attribution.pod_devices(state) or self._may_be_annotated):
            return
        try:
            pods = await self._list()
        except GpuyardError as error:
            self._listing_problem = str(error)
            raise
        if self._node.state.usage != state.usage:  # A name may now be another pod's. We have been woken.
            return
        self._node.update(
            pods={use.pod: pods[use.pod] for use in attribution.pod_devices(state) if use.pod in pods}
        )
        if self._settings.pod_annotation:
            self._may_be_annotated = True
            await self._annotate(pods, wanted := attribution.devices_annotations(state, self._attribution))
            self._may_be_annotated = bool(wanted)

    async def _unlisted(self, state: NodeState) -> frozenset[PodDevice]:
        """The kubelet lists no claim that only an init container has, and no force-deleted pod."""
        self._reserved = {
            hold.key: self._reserved[hold.key] for hold in state.claims if hold.key in self._reserved
        }
        users = ClaimPodResolver(self._client, self._node_name)
        for hold in state.claims:
            if state.usage and hold.key in state.usage.claims:
                self._reserved[hold.key] = frozenset()
            elif hold.key not in self._reserved and hold.occupied and hold.namespace and hold.name:
                pods = hold.pods or await self._pods_of(hold, users)
                self._reserved[hold.key] = frozenset(
                    PodDevice(f"{hold.namespace}/{pod}", hold.driver, device)
                    for pod in pods
                    for device in hold.occupied
                )
        return frozenset().union(*self._reserved.values())

    async def _pods_of(self, hold: PreparedClaim, users: ClaimPodResolver) -> list[str]:
        """For a claim that is reserved for a PodGroup, or that an earlier agent has prepared."""
        claim = await resourceclaim.fetch(self._client, hold.namespace or "", hold.name or "")
        return await users.pod_names(claim) if claim and claim["metadata"]["uid"] == hold.uid else []

    async def _annotate(self, pods: Mapping[str, PodInfo], wanted: Mapping[str, str]) -> None:
        """One pod's failure does not hold up the others."""
        failure = None
        for name, pod in pods.items():
            if pod.devices == wanted.get(name):
                continue
            metadata = {
                "annotations": {DEVICES_ANNOTATION: wanted.get(name)},
                **({"uid": pod.uid} if pod.uid else {}),
            }
            try:
                await self._client.patch(POD.path(*name.split("/")), {"metadata": metadata})
            except ApiError as error:
                if not error.status:
                    raise
                if "denied" in str(error):
                    self._note_refusal(name, error)
                elif error.status != HTTPStatus.NOT_FOUND:
                    failure = error
        self._refused &= pods.keys()
        if failure:
            raise failure

    def _note_refusal(self, pod: str, error: ApiError) -> None:
        """By somebody's admission rule. One tenant's pod must not take the agent down."""
        if pod not in self._refused:
            self._refused.add(pod)
            self._events.warning("PodAnnotationFailing", f"cannot annotate the pod {pod}: {error}")

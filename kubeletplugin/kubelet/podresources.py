"""Asks the kubelet which pods have devices: for the history, and so that no GPU is given out twice."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import podresources_pb2 as messages
from gpuyard.api.kubelet.podresources_pb2_grpc import PodResourcesListerStub
from gpuyard.api.modes import Mode
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ExternalAllocation, KubeletUsage, PodDevice, PreparedClaim
from gpuyard.kubeletplugin.cdi import specs
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import KUBELET_SOCKET, device_plugin_dir
from gpuyard.kubeletplugin.kubelet.init_container_devices import InitContainerDevices
from gpuyard.kubeletplugin.kubelet.sockets import dial, socket_identity
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.hardware.host import list_names
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)

_CALL_SECONDS = 5
# A kubelet that has just started answers before it has learnt of its pods.
_SETTLE_SECONDS = 30


class PodResources:
    def __init__(
        self, settings: Settings, node: StateStore, client: Client, dialects: Collection[VendorProfile]
    ) -> None:
        self.prepared_claims: Sequence[PreparedClaim] = ()
        """What the kubelet last said that we have prepared."""
        self._settings = settings
        self._device_plugins = device_plugin_dir(settings)
        self._node = node
        self._client = client
        self._drivers = {dialect.driver for dialect in dialects}
        self._stacks = [dialect.upstream for dialect in dialects]
        self._init_holds = InitContainerDevices(node.name, client, self._is_gpu)
        self._uses: frozenset[PodDevice] = frozenset()
        self._socket = settings.kubelet_root / "pod-resources" / "kubelet.sock"
        self._pods_folder = settings.kubelet_root / "pods"
        self._kubelet: object = None
        self._confirmed: object = None
        self._settled_at = 0.0
        self._occupying: dict[ExternalAllocation, bool] = {}
        waits = _CALL_SECONDS + settings.api_timeout
        self.loop = ControlLoop("pod resources", self._refresh, settings.recheck_interval, waits)

    async def refresh_if_in_doubt(self) -> None:
        """Ask again if the last answer could be wrong enough to matter to a prepare.

        A device plugin may give a GPU away at any moment. And a kubelet is sure to know its pods
        only once it has begun to prepare.
        """
        kubelet = socket_identity(self._socket)
        others = set(list_names(self._device_plugins)) - {KUBELET_SOCKET, "kubelet_internal_checkpoint"}
        if others or self._node.state.external_allocations != () or kubelet != self._confirmed:
            await self.loop.run_and_wait()
            if self.loop.problem:
                raise GpuyardError(f"it is not known which GPUs other pods hold: {self.loop.problem}")
            self._confirmed = kubelet

    async def _refresh(self) -> None:
        kubelet = socket_identity(self._socket)
        if not (kubelet or self._kubelet or self._pods_folder.exists()):
            # No kubelet has run here. If the root is wrong, registration says so, but an observer has none.
            observing = (self._node.state.mode or self._node.state.config.mode) is Mode.NONE
            self._node.update(external_allocations=(), usage=None if observing else KubeletUsage())
            return
        try:
            pods = await self._list()
        except GpuyardError:
            self._node.update(usage=None, pods={})
            raise
        if self._kubelet not in (None, kubelet):
            self._settled_at = time.monotonic() + _SETTLE_SECONDS
        self._kubelet = kubelet
        self._device_plugins = device_plugin_dir(self._settings)
        self.prepared_claims = list(_prepared_claims(pods))
        foreign = await self._without_admin_access(
            {hold for pod in pods for hold in self._external_allocations(pod)}
        )
        foreign |= await self._init_holds.not_among(foreign, self._device_plugins)
        uses = {
            *_prepared_pod_devices(pods),
            *(PodDevice(h.pod, h.resource, h.device) for h in foreign if self._is_use(h)),
        }
        if time.monotonic() < self._settled_at:
            foreign |= set(self._node.state.external_allocations or ())
            uses |= set() if pods else self._uses  # It learns of all its pods at once.
        self._uses = frozenset(uses)
        uids = list_names(self._pods_folder) if uses else ()
        containers = frozenset(found for found in _containers(pods) if found[0] in uses)
        usage = KubeletUsage(
            self._uses, frozenset(hold.key for hold in self.prepared_claims), frozenset(uids), containers
        )
        known = self._node.state.pods if usage == self._node.state.usage else {}
        self._node.update(external_allocations=tuple(sorted(foreign, key=str)), usage=usage, pods=known)

    def _is_use(self, hold: ExternalAllocation) -> bool:
        """Of a GPU, by a pod whose name is known."""
        return "/" in hold.pod and (hold.resource in self._drivers or self._is_gpu(hold.resource))

    def _is_gpu(self, resource: str) -> bool:
        return any(s.is_gpu_resource(resource) or resource in s.passthrough_resources for s in self._stacks)

    async def _list(self) -> Sequence[messages.PodResources]:
        try:
            async with dial(self._socket) as channel:
                stub = PodResourcesListerStub(channel)
                answer = await stub.List(messages.ListPodResourcesRequest(), timeout=_CALL_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise GpuyardError(
                f"the kubelet does not answer on {self._socket} ({error.code().name})"
            ) from None
        return answer.pod_resources

    def _external_allocations(self, pod: messages.PodResources) -> Iterator[ExternalAllocation]:
        name = f"{pod.namespace}/{pod.name}"
        for container in pod.containers:
            for devices in container.devices:
                yield from (
                    ExternalAllocation(name, devices.resource_name, id_) for id_ in devices.device_ids
                )
            for claim in container.dynamic_resources:
                for device in claim.claim_resources:
                    ids = [cdi_device.name for cdi_device in device.cdi_devices]
                    ours = specs.claims_from_device_ids(ids) or any(map(specs.is_mps_pod_id, ids))
                    if device.driver_name in self._drivers and not ours:
                        reference = claim.claim_namespace, claim.claim_name
                        yield ExternalAllocation(name, device.driver_name, device.device_name, reference)

    async def _without_admin_access(self, holds: set[ExternalAllocation]) -> set[ExternalAllocation]:
        """A monitoring pod has admin access to every GPU and never ends, but occupies none."""
        self._occupying = {hold: known for hold, known in self._occupying.items() if hold in holds}
        await asyncio.gather(*(self._look_up(hold) for hold in holds - self._occupying.keys()))
        return {hold for hold in holds if self._occupying.get(hold, True)}

    async def _look_up(self, hold: ExternalAllocation) -> None:
        results: list[resourceclaim.AllocationResult] = []
        try:
            if hold.claim and (claim := await resourceclaim.fetch(self._client, *hold.claim)):
                results = resourceclaim.allocation_results(
                    claim, claim["metadata"]["uid"], hold.resource, self._node.name
                )
        except GpuyardError as error:
            log.debug("taking %s as occupied for now: %s", hold.device, error)
            return
        admin = [result.admin for result in results if result.device == hold.device]
        self._occupying[hold] = not (admin and all(admin))


def _containers(pods: Sequence[messages.PodResources]) -> Iterator[tuple[PodDevice, str, str]]:
    for pod, container in [(p, container) for p in pods for container in p.containers]:
        name = f"{pod.namespace}/{pod.name}"
        for devices in container.devices:
            yield from (
                (PodDevice(name, devices.resource_name, id_), container.name, "")
                for id_ in devices.device_ids
            )
        for claim in container.dynamic_resources:
            for device in claim.claim_resources:
                yield (
                    PodDevice(name, device.driver_name, device.device_name),
                    container.name,
                    claim.claim_name,
                )


def _prepared_pod_devices(pods: Sequence[messages.PodResources]) -> Iterator[PodDevice]:
    for pod in pods:
        for hold in _prepared_claims([pod]):
            yield from (
                PodDevice(f"{pod.namespace}/{pod.name}", hold.driver, device) for device in hold.occupied
            )


def _prepared_claims(pods: Sequence[messages.PodResources]) -> Iterator[PreparedClaim]:
    ids: dict[tuple[str, str], list[str]] = {}
    containers = [container for pod in pods for container in pod.containers]
    for claim in (claim for container in containers for claim in container.dynamic_resources):
        named = ids.setdefault((claim.claim_namespace, claim.claim_name), [])
        named += [cdi_device.name for device in claim.claim_resources for cdi_device in device.cdi_devices]
    for (namespace, name), named in ids.items():
        yield from (
            replace(hold, namespace=namespace, name=name) for hold in specs.claims_from_device_ids(named)
        )

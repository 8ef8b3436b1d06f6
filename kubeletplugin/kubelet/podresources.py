"""Asks the kubelet's pod resources API which pods have devices.

The answer keeps a GPU from being allocated twice, and feeds the history.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import grpc

from gpuyard.api.errors import GpuyardError
from gpuyard.api.kubelet import podresources_pb2 as messages
from gpuyard.api.kubelet.podresources_pb2_grpc import PodResourcesListerStub
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin import resourceclaim
from gpuyard.kubeletplugin.allocations import ExternalAllocation, KubeletUsage, PodDevice, PreparedClaim
from gpuyard.kubeletplugin.cdi import specs
from gpuyard.kubeletplugin.config import Settings
from gpuyard.kubeletplugin.kubelet.device_plugin_folder import (
    DEVICE_CHECKPOINT,
    KUBELET_SOCKET,
    device_plugin_dir,
)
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
        self, settings: Settings, store: StateStore, client: Client, profiles: Collection[VendorProfile]
    ) -> None:
        self.prepared_claims: Sequence[PreparedClaim] = ()
        """The claims that the kubelet last listed as prepared by us."""
        self._settings = settings
        self._device_plugin_dir = device_plugin_dir(settings)
        self._store = store
        self._client = client
        self._drivers = {profile.driver for profile in profiles}
        self._upstreams = [profile.upstream for profile in profiles]
        self._init_containers = InitContainerDevices(store.name, client, self._is_gpu_resource)
        self._pod_devices: frozenset[PodDevice] = frozenset()
        self._socket = settings.kubelet_root / "pod-resources" / "kubelet.sock"
        self._pods_folder = settings.kubelet_root / "pods"
        self._last_kubelet: object = None
        """The identity of the socket that last answered. It changes when the kubelet restarts."""
        self._kubelet_at_last_prepare: object = None
        self._settled_at = 0.0
        self._occupies_gpu: dict[ExternalAllocation, bool] = {}
        longest_wait = _CALL_SECONDS + settings.api_timeout
        self.loop = ControlLoop("pod resources", self._poll, settings.recheck_interval, longest_wait)

    async def refresh(self) -> None:
        """Ask the kubelet now, and raise if it does not answer."""
        await self.loop.run_and_wait()
        if self.loop.problem:
            raise GpuyardError(f"it is not known which GPUs other pods hold: {self.loop.problem}")

    async def refresh_if_in_doubt(self) -> None:
        """Before a prepare, ask again if the last answer could be wrong in a way that matters.

        A device plugin may allocate a GPU at any moment. And a kubelet is sure to know its pods only once it
        has begun to prepare claims.
        """
        kubelet = socket_identity(self._socket)
        plugin_sockets = set(list_names(self._device_plugin_dir)) - {KUBELET_SOCKET, DEVICE_CHECKPOINT}
        has_other_allocations = self._store.state.external_allocations != ()
        if plugin_sockets or has_other_allocations or kubelet != self._kubelet_at_last_prepare:
            await self.refresh()
            self._kubelet_at_last_prepare = kubelet

    async def _poll(self) -> None:
        kubelet = socket_identity(self._socket)
        if not (kubelet or self._last_kubelet or self._pods_folder.exists()):
            # No kubelet has run here, or its root is wrong. Registration reports a wrong root. In the mode
            # `none` nothing registers, so the usage stays unknown there.
            usage = None if self._store.state.observing else KubeletUsage()
            self._store.update(external_allocations=(), usage=usage)
            return
        try:
            pods = await self._list()
        except GpuyardError:
            self._store.update(usage=None, pods={})
            raise
        if self._last_kubelet not in (None, kubelet):
            self._settled_at = time.monotonic() + _SETTLE_SECONDS
        self._last_kubelet = kubelet
        self._device_plugin_dir = device_plugin_dir(self._settings)
        self.prepared_claims = list(_prepared_claims(pods))
        await self._update_state(pods)

    async def _update_state(self, pods: Sequence[messages.PodResources]) -> None:
        listed = {allocation for pod in pods for allocation in self._external_allocations(pod)}
        external = await self._without_admin_access(listed)
        external |= await self._init_containers.not_among(external, self._device_plugin_dir)
        pod_devices = set(_prepared_pod_devices(pods))
        for allocation in filter(self._is_gpu_of_known_pod, external):
            pod_devices.add(PodDevice(allocation.pod, allocation.resource, allocation.device))
        if time.monotonic() < self._settled_at:
            external.update(self._store.state.external_allocations or ())
            if not pods:  # The kubelet learns of all its pods at once.
                pod_devices |= self._pod_devices
        self._pod_devices = frozenset(pod_devices)
        usage = KubeletUsage(
            pod_devices=self._pod_devices,
            claims=frozenset(claim.key for claim in self.prepared_claims),
            pod_uids=frozenset(list_names(self._pods_folder) if pod_devices else ()),
            containers=frozenset(entry for entry in _containers(pods) if entry[0] in pod_devices),
        )
        state = self._store.state
        self._store.update(
            external_allocations=tuple(sorted(external, key=str)),
            usage=usage,
            pods=state.pods if usage == state.usage else {},
        )

    def _is_gpu_of_known_pod(self, allocation: ExternalAllocation) -> bool:
        """An init container's pod is known only by its UID while the API server does not answer."""
        is_gpu = allocation.resource in self._drivers or self._is_gpu_resource(allocation.resource)
        return is_gpu and "/" in allocation.pod

    def _is_gpu_resource(self, resource: str) -> bool:
        return any(
            upstream.is_gpu_resource(resource) or resource in upstream.passthrough_resources
            for upstream in self._upstreams
        )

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
                    is_ours = specs.claims_from_device_ids(ids) or any(map(specs.is_mps_pod_id, ids))
                    if device.driver_name in self._drivers and not is_ours:
                        reference = claim.claim_namespace, claim.claim_name
                        yield ExternalAllocation(name, device.driver_name, device.device_name, reference)

    async def _without_admin_access(self, allocations: set[ExternalAllocation]) -> set[ExternalAllocation]:
        """A monitoring pod has admin access to every GPU and never ends, but it occupies none."""
        for ended in self._occupies_gpu.keys() - allocations:
            del self._occupies_gpu[ended]
        await asyncio.gather(*map(self._look_up_access, allocations - self._occupies_gpu.keys()))
        return {allocation for allocation in allocations if self._occupies_gpu.get(allocation, True)}

    async def _look_up_access(self, allocation: ExternalAllocation) -> None:
        results: list[resourceclaim.AllocationResult] = []
        try:
            claim = await resourceclaim.fetch(self._client, *allocation.claim) if allocation.claim else None
            if claim:
                uid = claim["metadata"]["uid"]
                results = resourceclaim.allocation_results(claim, uid, allocation.resource, self._store.name)
        except GpuyardError as error:
            log.debug("treating %s as in use for now: %s", allocation.device, error)
            return
        admin_flags = [result.admin for result in results if result.device == allocation.device]
        self._occupies_gpu[allocation] = not (admin_flags and all(admin_flags))


def _containers(pods: Sequence[messages.PodResources]) -> Iterator[tuple[PodDevice, str, str]]:
    """Yield each device with its container's name, and its claim's name if it has one."""
    for pod in pods:
        name = f"{pod.namespace}/{pod.name}"
        for container in pod.containers:
            for devices in container.devices:
                for id_ in devices.device_ids:
                    yield PodDevice(name, devices.resource_name, id_), container.name, ""
            for claim in container.dynamic_resources:
                for device in claim.claim_resources:
                    yield (
                        PodDevice(name, device.driver_name, device.device_name),
                        container.name,
                        claim.claim_name,
                    )


def _prepared_pod_devices(pods: Sequence[messages.PodResources]) -> Iterator[PodDevice]:
    for pod in pods:
        for claim in _prepared_claims([pod]):
            for device in claim.occupied:
                yield PodDevice(f"{pod.namespace}/{pod.name}", claim.driver, device)


def _prepared_claims(pods: Sequence[messages.PodResources]) -> Iterator[PreparedClaim]:
    """Recognize our claims by the IDs of their CDI devices."""
    ids_by_claim: dict[tuple[str, str], list[str]] = {}
    containers = [container for pod in pods for container in pod.containers]
    for container in containers:
        for listed in container.dynamic_resources:
            ids = ids_by_claim.setdefault((listed.claim_namespace, listed.claim_name), [])
            ids += [cdi_device.name for device in listed.claim_resources for cdi_device in device.cdi_devices]
    for (namespace, name), ids in ids_by_claim.items():
        for claim in specs.claims_from_device_ids(ids):
            yield replace(claim, namespace=namespace, name=name)

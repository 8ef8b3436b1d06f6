"""Answers, for every reconciler, which pods have a GPU."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.controller.agent_client import AgentClients
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import ClaimView, PhysicalGpuView, parent_gpu
from gpuyard.controller.cache.views import DRA_DRIVERS, SliceView
from gpuyard.domain.text import join_truncated
from gpuyard.kube.client import Client
from gpuyard.kube.consumers import DeviceKey, GpuConsumer, list_consumers
from gpuyard.kube.kinds import POD, RESOURCE_CLAIM
from gpuyard.kube.objects import Pod
from gpuyard.kube.pods import namespaced_name

_MAX_NAMED_PODS = 20


@dataclass(frozen=True)
class NodeConsumers:
    consumers: Collection[GpuConsumer]
    doubt: str | None
    """Why the node may have more consumers than these."""
    processes: Sequence[str] = ()
    """The processes that have the GPUs open, if the caller asked for them."""


class _ReportedDevice(BaseModel):
    slot: str
    pod: str = Field(max_length=317)
    resource: str
    device: str


class _AgentAnswer(BaseModel):
    holders: list[_ReportedDevice]
    processes: list[Annotated[str, Field(max_length=64)]] = []


class ConsumerQuery:
    """A claim shows a pod from the moment it is scheduled. Only the agent knows a device plugin's pods."""

    def __init__(self, client: Client, cache: ClusterCache, agents: AgentClients) -> None:
        self._client = client
        self._cache = cache
        self._agents = agents

    async def on_node(
        self, node: str, gpus: Collection[PhysicalGpuView], taint: str | None = None, openers_of: str = ""
    ) -> NodeConsumers:
        """Return the pods that have these GPUs, through DRA or a device plugin.

        Pods with admin access are skipped. So are those that tolerate `taint`, as their replacements would
        get the same GPU. `openers_of` names a vendor whose GPUs' processes are wanted too.
        """
        # Pods are listed before claims are read, so that a pod which is created again under its name is not
        # taken for the one that a claim was reserved for.
        listed = await self._client.list_or_none(POD.path(), {"fieldSelector": f"spec.nodeName={node}"})
        pods = {namespaced_name(pod): pod for pod in listed or ()}
        gpu_by_address = {view.gpu.address: view for view in gpus if view.gpu}
        address_by_device = {
            device: address for address, view in gpu_by_address.items() for device in view.devices
        }

        addresses: dict[tuple[str, DeviceKey], str] = {}
        tolerating: set[tuple[str, DeviceKey]] = set()
        for claim in await self._claims():
            for device, tolerated_taints in claim.devices.items():
                if device[1] != node:
                    continue
                for name in claim.pod_names(pods):
                    if taint is not None and not tolerated_taints.isdisjoint(("", taint)):
                        tolerating.add((name, device))
                    if parent_gpu(device) in address_by_device:
                        addresses[name, device] = address_by_device[parent_gpu(device)]

        doubt = None
        try:
            answer = await self._ask_agent(node, openers_of)
        except GpuyardError as error:
            answer = _AgentAnswer(holders=[])
            doubt = f"the agent on {node} cannot be asked: {error}"
        for reported in answer.holders:
            if reported.slot in gpu_by_address:
                addresses[reported.pod, (reported.resource, node, reported.device)] = reported.slot

        devices_by_pod: dict[str, dict[DeviceKey, str]] = {}
        for (name, device), address in sorted(addresses.items()):
            # A fault of one partition leaves the pods of the GPU's other partitions alone.
            is_unaffected = taint == UNHEALTHY_TAINT and not gpu_by_address[address].is_faulty_for(device[2])
            if not (is_unaffected or (name, device) in tolerating or _has_finished(pods.get(name))):
                devices_by_pod.setdefault(name, {})[device] = address
        consumers = [
            GpuConsumer(
                name, node, frozenset(devices), pods.get(name), pci_addresses=frozenset(devices.values())
            )
            for name, devices in devices_by_pod.items()
        ]
        return NodeConsumers(consumers, doubt, answer.processes)

    async def _claims(self) -> list[ClaimView]:
        if self._cache.claims.has_synced:
            return self._cache.claims.values()
        listed = await self._client.list_or_none(RESOURCE_CLAIM.path())
        return [view for view in map(ClaimView.from_claim, listed or ()) if view]

    async def _ask_agent(self, node: str, vendor: str) -> _AgentAnswer:
        agent = self._agents.get(node)
        if agent is None:
            raise GpuyardError("there is none")
        try:
            return _AgentAnswer.model_validate_json(await agent.consumers(vendor))
        except ValidationError:
            raise GpuyardError("its answer is not a list of pods") from None


async def list_claim_consumers(client: Client, slices: Collection[SliceView]) -> list[GpuConsumer]:
    """Return the pods that could not end without an agent.

    A pod counts from the moment its claim is reserved, since the kubelet will ask to unprepare the claim even
    if the pod never started. A pool that a vendor's own driver publishes is that driver's business.
    The caller is about to take agents away, so this asks the API server and does not trust the cache.
    """
    foreign_pools = {(view.driver, view.pool) for view in slices if not view.ours}
    return [
        consumer
        for consumer in await list_consumers(client, DRA_DRIVERS, every_reservation=True)
        if any(device[:2] not in foreign_pools for device in consumer.devices)
    ]


def workloads_only(consumers: Iterable[GpuConsumer]) -> list[GpuConsumer]:
    """Leave out the exporters and MPS pods, which gpuyard removes by itself."""
    return [consumer for consumer in consumers if not consumer.ours]


def join_names(consumers: Iterable[GpuConsumer]) -> str:
    return join_truncated(list(dict.fromkeys(consumer.name for consumer in consumers)), _MAX_NAMED_PODS)


def _has_finished(pod: Pod | None) -> bool:
    return pod is not None and pod.get("status", {}).get("phase") in ("Succeeded", "Failed")

"""Finds the pods that have some of a node's GPUs, by DRA or through a device plugin."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import aiohttp
from pydantic import BaseModel, Field, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.controller.agent_client import AgentAddress, AgentClient, addresses
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import ClaimView, PhysicalGpuView, parent_gpu
from gpuyard.kube.claims import claim_names
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import POD, RESOURCE_CLAIM, is_terminating
from gpuyard.kube.pods import namespaced_name


@dataclass(frozen=True)
class GpuConsumer:
    name: str
    """As `namespace/name`."""
    slots: frozenset[str]
    pod: Json | None
    """None if the node has no such pod: it has been deleted, or is not bound yet."""

    @property
    def living_pod(self) -> Json | None:
        """The pod, unless it has gone or is ending already."""
        return self.pod if self.pod and not is_terminating(self.pod) else None


@dataclass(frozen=True)
class Occupancy:
    occupants: Collection[GpuConsumer]
    doubt: str | None
    """Why there may be more."""
    processes: Sequence[str] = ()
    """Those that have the GPUs open, if that was asked."""


class _Holder(BaseModel):
    slot: str
    pod: str = Field(max_length=317)
    resource: str
    device: str


class _Answer(BaseModel):
    holders: list[_Holder]
    processes: list[Annotated[str, Field(max_length=64)]] = []


class Finder:
    """Claims show a pod from the moment it is scheduled. Only the agent knows a device plugin's."""

    def __init__(
        self, client: Client, session: aiohttp.ClientSession, observer: ClusterCache, namespace: str
    ) -> None:
        self._client = client
        self._session = session
        self._observer = observer
        self._namespace = namespace
        self._agents: dict[str, tuple[AgentAddress, AgentClient, asyncio.Lock]] = {}

    async def find(
        self, node: str, slots: Collection[PhysicalGpuView], taint: str | None = None, openers_of: str = ""
    ) -> Occupancy:
        """Monitors are none. Nor is a pod that tolerates `taint`, as its successor would be let in too."""
        # First, so that a pod which is made anew under its name is not taken for the one that was meant.
        listed = await self._client.list_or_none(POD.path(), {"fieldSelector": f"spec.nodeName={node}"}) or ()
        pods = {namespaced_name(pod): pod for pod in listed}
        spared = {
            (name, device): taint is not None and not tolerated.isdisjoint(("", taint))
            for claim in await self._claims()
            for device, tolerated in claim.devices.items()
            if device[1] == node
            for name in _users(claim, pods)
        }
        wanted, doubt = {device: s.gpu.address for s in slots if s.gpu for device in s.devices}, None
        held = [
            (name, device, wanted[parent_gpu(device)])
            for name, device in spared
            if parent_gpu(device) in wanted
        ]
        processes: list[str] = []
        try:
            answer = await self._ask(node, slots, openers_of)
            told, processes = answer.holders, answer.processes
            held += [(h.pod, (h.resource, node, h.device), h.slot) for h in told if h.slot in wanted.values()]
        except GpuyardError as error:
            doubt = f"the agent on {node} cannot be asked: {error}"
        if taint == UNHEALTHY_TAINT:  # A fault of one MIG instance leaves the pods of the others alone.
            by_address = {slot.gpu.address: slot for slot in slots if slot.gpu}
            held = [(pod, device, at) for pod, device, at in held if by_address[at].is_faulty_for(device[2])]
        found: dict[str, set[str]] = {}
        for name, device, slot in sorted(held):
            if not (spared.get((name, device)) or _has_ended(pods.get(name, {}))):
                found.setdefault(name, set()).add(slot)
        return Occupancy(
            [GpuConsumer(name, frozenset(own), pods.get(name)) for name, own in found.items()],
            doubt,
            processes,
        )

    async def _claims(self) -> list[ClaimView]:
        if self._observer.claims.sync_count:
            return self._observer.claims.values()
        return [
            own
            for claim in await self._client.list_or_none(RESOURCE_CLAIM.path()) or ()
            if (own := ClaimView.from_object(claim))
        ]

    async def _ask(self, node: str, slots: Collection[PhysicalGpuView], vendor: str) -> _Answer:
        nodes = {own.name: own for own in self._observer.nodes.values()}
        self._agents = {name: agent for name, agent in self._agents.items() if name in nodes}
        ports = [(node, slot.host_port) for slot in slots]
        if not (address := addresses(nodes, ports, self._observer.agent_pods.values()).get(node)):
            raise GpuyardError("there is none")
        if node not in self._agents or self._agents[node][0] != address:
            remote = AgentClient(self._client, self._session, self._namespace, node, address)
            self._agents[node] = address, remote, asyncio.Lock()
        _, remote, turn = self._agents[node]
        try:
            async with turn:  # An agent checks one token at a time.
                return _Answer.model_validate_json(await remote.consumers(vendor))
        except ValidationError:
            raise GpuyardError("its answer is not a list of pods") from None


def _users(claim: ClaimView, pods: Mapping[str, Json]) -> list[str]:
    """`pods` are those of the claim's node, by `namespace/name`."""
    names = [
        name for name, uid in claim.pods.items() if name not in pods or pods[name]["metadata"]["uid"] == uid
    ]
    if claim.for_group:
        namespace, _, claim_name = claim.name.partition("/")
        names += [
            name
            for name, pod in pods.items()
            if pod["metadata"]["namespace"] == namespace and claim_name in claim_names(pod)
        ]
    return names


def _has_ended(pod: Mapping[str, Json]) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")

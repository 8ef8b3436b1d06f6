"""Follows the agent's own Node: the label that sets its mode, and what the scheduler sees on it."""

import logging
from collections.abc import Collection

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, labelled_mode
from gpuyard.domain.journal import machine_id
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.kinds import NODE
from gpuyard.kube.watch import Watch
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)


async def owner_reference(client: Client, name: str) -> Json:
    """Looked up each time: a Node that was made anew has a new UID, and would not keep our objects."""
    if not (node := await client.get_or_none(NODE.path(name=name))):
        raise GpuyardError(f"there is no Node named {name}; check --node-name")
    uid = node["metadata"]["uid"]
    return {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid, "controller": True}


class NodeWatch:
    def __init__(
        self,
        node: StateStore,
        client: Client,
        events: EventRecorder,
        pods: PodResources,
        dialects: Collection[VendorProfile],
    ) -> None:
        self._node = node
        self._events = events
        self._pods = pods
        self._stacks = [dialect.upstream for dialect in dialects]
        self._watch = Watch(client, NODE.path(), {"fieldSelector": f"metadata.name={node.name}"})
        self._label: str | None = None
        self.loop = ControlLoop(
            "node watch", self._follow, 0, longest_wait=self._watch.longest_wait + client.timeout
        )

    async def close(self) -> None:
        await self._watch.close()

    async def _follow(self) -> None:
        # A Node that was deleted is about to be made anew, and says nothing meanwhile.
        if await self._watch.advance() and (self._watch.latest or not self._node.state.mode):
            await self._read(self._watch.latest or {"metadata": {}})

    async def _read(self, body: Json) -> None:
        state, labels = self._node.state, body["metadata"].get("labels", {})
        allocatable = body.get("status", {}).get("allocatable", {})
        some = [name for name, count in allocatable.items() if count != "0"]
        advertised = frozenset(name for name in some for stack in self._stacks if stack.is_gpu_resource(name))
        if (
            state.allocatable_resources - advertised
        ):  # The plugin may have given a GPU away just before it stopped.
            await self._pods.loop.run_and_wait()
        mode, label = labelled_mode(labels) or state.config.mode, labels.get(MODE_LABEL)
        if label not in (None, self._label) and not labelled_mode(labels):
            self._events.warning(
                "UnknownMode", f"the label {MODE_LABEL}={label} is not dra, dp or none; the mode is {mode}"
            )
        if not state.mode:
            log.info("the mode is %s", mode)
        elif mode is not state.mode:
            self._events.normal("ModeChanged", f"the mode was {state.mode}, and is now {mode}")
        self._label = label
        machine = machine_id(body.get("spec", {}).get("providerID"))
        uid, runtime = (
            body["metadata"].get("uid"),
            body.get("status", {}).get("nodeInfo", {}).get("containerRuntimeVersion"),
        )
        self._node.update(
            mode=mode,
            allocatable_resources=advertised,
            uid=uid,
            machine=machine,
            labels=labels,
            runtime=runtime,
        )

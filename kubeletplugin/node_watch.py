"""Watches the agent's own Node for its mode label, and for the resources that the scheduler sees on it."""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, Mode, labelled_mode
from gpuyard.api.timestamps import parse_timestamp
from gpuyard.domain.journal import machine_id
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import NODE
from gpuyard.kube.objects import Node
from gpuyard.kube.store import Store
from gpuyard.kubeletplugin.kubelet.podresources import PodResources
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder
from gpuyard.vendors.profile import VendorProfile

log = logging.getLogger(__name__)


async def owner_reference(client: Client, name: str) -> Json:
    """Look the Node up each time: a recreated Node has a new UID, and the old one would own nothing."""
    node = await client.get_or_none(NODE.path(name=name))
    if not node:
        raise GpuyardError(f"there is no Node named {name}; check --node-name")
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "name": name,
        "uid": node["metadata"]["uid"],
        "controller": True,
    }


@dataclass(frozen=True)
class _NodeView:
    uid: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    gpu_resources: frozenset[str] = frozenset()
    provider_id: str | None = None
    runtime: str | None = None
    created: float = 0


class NodeWatch:
    def __init__(
        self,
        store: StateStore,
        client: Client,
        events: EventRecorder,
        pod_resources: PodResources,
        profiles: Collection[VendorProfile],
    ) -> None:
        self._store = store
        self._events = events
        self._pod_resources = pod_resources
        self._profiles = profiles
        self._last_mode_label: str | None = None
        self.loop = ControlLoop("node", self._reconcile, None, longest_wait=pod_resources.loop.longest_wait)
        self._nodes = Store(self._view, self.loop.trigger)
        selector = f"metadata.name={store.name}"
        self.watch_loop = Informer("node watch", client, NODE, self._nodes, fields=selector).loop

    def _view(self, node: Node) -> _NodeView:
        status = node.get("status", {})
        allocatable = [name for name, count in status.get("allocatable", {}).items() if count != "0"]
        return _NodeView(
            uid=node["metadata"].get("uid"),
            labels=node["metadata"].get("labels", {}),
            gpu_resources=frozenset(filter(self._is_gpu_resource, allocatable)),
            provider_id=node.get("spec", {}).get("providerID"),
            runtime=status.get("nodeInfo", {}).get("containerRuntimeVersion"),
            created=parse_timestamp(node["metadata"]["creationTimestamp"]),
        )

    def _is_gpu_resource(self, name: str) -> bool:
        return any(profile.upstream.is_gpu_resource(name) for profile in self._profiles)

    async def _reconcile(self) -> None:
        node = self._nodes.get(self._store.name)
        # A deleted Node is about to be recreated, so what it last said still applies.
        if not self._nodes.has_synced or (node is None and self._store.state.mode):
            return
        node = node or _NodeView()
        if self._store.state.allocatable_resources - node.gpu_resources:
            # A device plugin has stopped, and may have allocated a GPU just before.
            await self._pod_resources.loop.run_and_wait()
        mode = labelled_mode(node.labels) or self._unlabelled_mode(node)
        self._report_mode(mode, node.labels)
        self._store.update(
            mode=mode,
            allocatable_resources=node.gpu_resources,
            uid=node.uid,
            machine=machine_id(node.provider_id),
            labels=node.labels,
            runtime=node.runtime,
        )

    def _unlabelled_mode(self, node: _NodeView) -> Mode:
        """The controller labels the nodes of a vendor's operator, but a new node's agent may start sooner."""
        state = self._store.state
        if state.operators.vendor_serving(node.labels):
            return Mode.NONE
        if seconds := state.operators.seconds_to_wait(node.labels, time.time() - node.created):
            self.loop.trigger_after(seconds)
            return Mode.NONE
        return state.config.mode

    def _report_mode(self, mode: Mode, labels: Mapping[str, str]) -> None:
        label = labels.get(MODE_LABEL)
        if label not in (None, self._last_mode_label) and not labelled_mode(labels):
            message = f"the label {MODE_LABEL}={label} is not dra, dp or none; the mode is {mode}"
            self._events.warning("UnknownMode", message)
        self._last_mode_label = label
        previous = self._store.state.mode
        if not previous:
            log.info("the mode is %s", mode)
        elif mode is not previous:
            self._events.normal("ModeChanged", f"the mode was {previous}, and is now {mode}")

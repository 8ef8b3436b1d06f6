"""Moves nodes between a device plugin and DRA.

Each step follows from the Node's labels, annotation and status, so an interrupted run can simply be repeated.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gpuyard.allocator.device_plugins import gpu_resources, is_left_to_device_plugin
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MODE_LABEL, Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.commands.migrate.plan import default_mode, uses_device_plugin
from gpuyard.cli.kubectl.commands.migrate.saved_state import (
    SavedState,
    annotation_patch,
    device_plugin_switch_labels,
)
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpus
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.waiting import wait_until_unblocked
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import DEVICE_CLASS, NODE, POD, RESOURCE_SLICE
from gpuyard.kube.node_taints import set_taint
from gpuyard.kube.objects import Node, Pod
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, namespaced_name
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.registry import vendor_profiles

TAINT = f"{DOMAIN}/migrating"
"""This is used in place of a cordon, which could not be told from one that a person had set."""

# The kubelet remembers a stopped plugin for five minutes, which the Node does not show. The other 15 s are
# for its next status update.
_KUBELET_GRACE_SECONDS = 315

_FindBlocker = Callable[[Node], Awaitable[str | None]]
"""Returns what a step still waits for, or None once it is done."""


@dataclass(frozen=True)
class NodeMigration:
    session: Session
    client: Client
    max_parallel: int
    step_timeout: float
    dry_run: bool

    async def move_to_dra(self, nodes: Sequence[str]) -> CommandResult:
        return await self._move_all(nodes, self._move_node_to_dra, "DRA")

    async def move_to_device_plugin(self, nodes: Sequence[str]) -> CommandResult:
        return await self._move_all(nodes, self._move_node_to_plugin, "a device plugin")

    async def _move_all(
        self, nodes: Sequence[str], move_node: Callable[[str], Awaitable[None]], destination: str
    ) -> CommandResult:
        """Move a few nodes at a time, and start no further node once one is stuck."""
        turns = asyncio.Semaphore(self.max_parallel)
        results = dict.fromkeys(nodes, "not started")
        stuck: list[str] = []

        async def move_in_turn(name: str) -> None:
            async with turns:
                if stuck:
                    return
                try:
                    await move_node(name)
                except GpuyardError as error:
                    stuck.append(name)
                    results[name] = f"stuck: {error}"
                else:
                    results[name] = (
                        f"would move to {destination}" if self.dry_run else f"served by {destination}"
                    )
                self.session.report(f"{name}: {results[name]}")

        await asyncio.gather(*map(move_in_turn, nodes))
        entries = [{"node": name, "result": result} for name, result in results.items()]
        parts: list[str | Table] = [Table(entries, {"NODE": "node", "RESULT": "result"}, shown=False)]
        if stuck:
            parts.append("Run the command again to continue. Nodes that have moved stay as they are.")
        return CommandResult({"nodes": entries, "dryRun": self.dry_run}, parts, found_problem=bool(stuck))

    async def _move_node_to_dra(self, name: str) -> None:
        node = await self._get_ready_node(name)
        current_labels = node["metadata"].get("labels", {})
        labels: dict[str, str | None] = {MODE_LABEL: Mode.DRA.value}
        for switch in device_plugin_switch_labels():
            if switch in current_labels:
                labels[switch] = "false"
        saved = SavedState.of(node) or SavedState({key: current_labels.get(key) for key in labels})
        if self.dry_run:
            return
        await self._relabel_under_taint(name, labels, saved, self._await_plugin_stopped)
        await self._wait(name, self._await_resources_removed)
        await self._save(name, SavedState(saved.labels))

    async def _move_node_to_plugin(self, name: str) -> None:
        node = await self._get_ready_node(name)
        if runs_kubelet_1_34(node):
            pods = [pod for pod in await self._pods(name) if pod["status"].get("extendedResourceClaimStatus")]
            if pods:
                raise GpuyardError(
                    f"Kubernetes 1.34 would count the GPUs of these pods twice, "
                    f"so end them first: {_names(pods)}"
                )
        previous = SavedState.of(node)
        saved = SavedState(previous.labels if previous else {MODE_LABEL: Mode.DP.value})
        labels = dict(saved.labels)
        # The policy's mode may have become dra since the labels were saved.
        restored_mode = labelled_mode({MODE_LABEL: labels.get(MODE_LABEL) or ""}) or await default_mode(
            self.client
        )
        if restored_mode == Mode.DRA:
            labels[MODE_LABEL] = Mode.DP.value
        if self.dry_run:
            return
        await self._relabel_under_taint(name, labels, saved, self._await_slices_withdrawn)
        await self._wait(name, self._await_plugin_started)
        await self._save(name, None)

    async def _relabel_under_taint(
        self, name: str, labels: dict[str, str | None], saved: SavedState, find_blocker: _FindBlocker
    ) -> None:
        """Change the node's mode, and keep new pods off it until the old mode has stopped.

        The scheduler learns of the change late. The kubelet would reject pods sent for the old mode.
        """
        metadata = {"labels": labels, "annotations": annotation_patch(saved)}
        try:
            await set_taint(self.client, name, TAINT, wanted=True, metadata=metadata)
            await self._wait(name, find_blocker)
        finally:
            await set_taint(self.client, name, TAINT, wanted=False)

    async def _await_plugin_stopped(self, node: Node) -> str | None:
        if advertised := [resource for resource, count in gpu_resources(node).items() if count]:
            return (
                f"a device plugin still advertises {join_names(advertised)}; "
                "if it is a vendor's, take its DaemonSet off the node"
            )
        name = node["metadata"]["name"]
        has_free_gpu = any(
            physical.gpu.on_bus and _is_free(physical) for physical in await list_gpus(self.client, name)
        )
        if has_free_gpu and not await self._has_slices(name):
            return "the agent has published no ResourceSlice yet"
        return None

    async def _await_resources_removed(self, node: Node) -> str | None:
        """Remove the stopped plugin's resources from the Node as soon as that is safe.

        On Kubernetes 1.34, DRA serves no request for an extended resource that the Node still lists.
        """
        name = node["metadata"]["name"]
        classes = await self.client.list_or_none(DEVICE_CLASS.path()) or ()
        served_by_dra = {device_class["spec"].get("extendedResourceName") for device_class in classes}
        stale = [
            resource
            for resource in gpu_resources(node)
            if resource in served_by_dra and is_left_to_device_plugin(node, resource)
        ]
        if not stale:
            return None
        if old_pods := list(filter(uses_device_plugin, await self._pods(name))):
            return (
                f"claims work, but Kubernetes 1.34 serves {join_names(stale)} "
                f"only after {_names(old_pods)} has ended"
            )
        saved = SavedState.of(node) or SavedState({})
        if not saved.plugin_gone_at:
            saved = SavedState(saved.labels, int(time.time()))
            await self._save(name, saved)
        if time.time() < saved.plugin_gone_at + _KUBELET_GRACE_SECONDS:
            return (
                f"claims work, and requests for {join_names(stale)} will work in five minutes, "
                "when the kubelet forgets the plugin"
            )
        removed = dict.fromkeys(stale)
        await self.client.patch(
            f"{NODE.path(name=name)}/status", {"status": {"capacity": removed, "allocatable": removed}}
        )
        return None

    async def _await_slices_withdrawn(self, node: Node) -> str | None:
        if await self._has_slices(node["metadata"]["name"]):
            return "the agent has not withdrawn its ResourceSlices yet"
        return None

    async def _await_plugin_started(self, node: Node) -> str | None:
        if any(gpu_resources(node, "capacity").values()):
            # With no free GPU, even a running plugin has nothing allocatable.
            gpus = await list_gpus(self.client, node["metadata"]["name"])
            if any(gpu_resources(node).values()) or not any(map(_is_free, gpus)):
                return None
        return "no device plugin advertises the node's GPUs yet"

    async def _wait(self, name: str, find_blocker: _FindBlocker) -> None:
        async def check_node() -> str | None:
            return await find_blocker(await self.client.get(NODE.path(name=name)))

        def report(blocker: str) -> None:
            self.session.report_waiting(f"{blocker} ({name})")

        if blocker := await wait_until_unblocked(check_node, self.step_timeout, report):
            raise GpuyardError(blocker)

    async def _save(self, name: str, state: SavedState | None) -> None:
        await self.client.patch(NODE.path(name=name), {"metadata": {"annotations": annotation_patch(state)}})

    async def _get_ready_node(self, name: str) -> Node:
        node = await self.client.get(NODE.path(name=name))
        if not is_condition_true(node, "Ready"):
            raise GpuyardError("the node is not ready")
        return node

    async def _pods(self, name: str) -> list[Pod]:
        query = {"fieldSelector": f"spec.nodeName={name},{UNFINISHED_PODS_SELECTOR}"}
        return await list_required(self.client, POD, query)

    async def _has_slices(self, name: str) -> bool:
        gpu_drivers = {profile.driver for profile in vendor_profiles().values()}
        slices = await self.client.list_or_none(
            RESOURCE_SLICE.path(), {"fieldSelector": f"spec.nodeName={name}"}
        )
        return any(resource_slice["spec"]["driver"] in gpu_drivers for resource_slice in slices or ())


def _is_free(physical: PhysicalGpu) -> bool:
    """A GPU that a pod still uses is advertised in the new mode only after that pod has ended."""
    return (
        physical.status.get("phase") == Phase.READY
        and not is_condition_true(physical.body, ConditionType.IN_USE)
        and not is_condition_true(physical.body, ConditionType.CORDONED)
    )


def _names(pods: Sequence[Pod]) -> str:
    return join_names(map(namespaced_name, pods))

"""Moves nodes between a device plugin and DRA. Each step follows from the Node, so it can be run again."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.allocator import device_plugins
from gpuyard.allocator.requests import left_to_plugin
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, Mode, labelled_mode
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.commands.migrate import plan
from gpuyard.cli.kubectl.commands.migrate.saved_state import OPERATORS_SWITCH, SavedState, annotation_patch
from gpuyard.cli.kubectl.shared import cluster
from gpuyard.cli.kubectl.shared.output import CommandResult, Table, some
from gpuyard.cli.kubectl.shared.waiting import outwait
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import DEVICE_CLASS, NODE, POD, RESOURCE_SLICE
from gpuyard.kube.node_taints import set_taint
from gpuyard.kube.pods import UNFINISHED_PODS_SELECTOR, namespaced_name
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.registry import vendor_profiles

TAINT = f"{DOMAIN}/migrating"
"""Not a cordon, which could not be told from a person's."""

# The kubelet's five minutes, which nothing on the Node shows, and its next look at them.
_FORGETTING_SECONDS = 315


@dataclass(frozen=True)
class Mover:
    client: Client
    say: Callable[[str], None]
    at_once: int
    seconds: float
    dry_run: bool

    async def start(self, names: Sequence[str], selector: str | None, *, force: bool) -> CommandResult:
        nodes, cards = await plan.chosen(self.client, names, selector)
        if not force and (planned := await plan.plan(self.client, nodes, cards)).found_problem:
            return CommandResult(
                planned.data, [*planned.parts, "Nothing was changed. Edit those, or use --force."], True
            )
        return await self._each(nodes, self._to_dra, "DRA")

    async def back(self, names: Sequence[str], selector: str | None) -> CommandResult:
        nodes, _ = await plan.chosen(self.client, names, selector)
        return await self._each(nodes, self._to_plugin, "a device plugin")

    async def _each(
        self, nodes: Mapping[str, Json], move: Callable[[str], Awaitable[None]], goal: str
    ) -> CommandResult:
        """It starts on no further node once one is stuck."""
        turns, results = asyncio.Semaphore(self.at_once), dict.fromkeys(nodes, "not started")

        async def one(name: str) -> None:
            async with turns:
                if any(own.startswith("stuck") for own in results.values()):
                    return
                try:
                    await move(name)
                    results[name] = f"would move to {goal}" if self.dry_run else f"served by {goal}"
                except GpuyardError as error:
                    results[name] = f"stuck: {error}"
                self.say(f"{name}: {results[name]}")

        await asyncio.gather(*map(one, nodes))
        entries = [{"node": name, "result": result} for name, result in results.items()]
        bad = any(own.startswith("stuck") for own in results.values())
        lines = ["Run it again to go on; what has moved stays so."] * bad
        table = Table(entries, {"NODE": "node", "RESULT": "result"}, shown=False)
        return CommandResult({"nodes": entries, "dryRun": self.dry_run}, [table, *lines], bad)

    async def _to_dra(self, name: str) -> None:
        node = await self._ready(name)
        labels = node["metadata"].get("labels", {})
        wanted = {MODE_LABEL: Mode.DRA.value} | (
            {OPERATORS_SWITCH: "false"} if OPERATORS_SWITCH in labels else {}
        )
        note = SavedState.of(node) or SavedState({key: labels.get(key) for key in wanted})
        if not self.dry_run:
            await self._switch(
                name, {"labels": wanted, "annotations": annotation_patch(note)}, self._plugin_stopped
            )
            await self._until(name, self._forgotten)
            await self._keep(name, SavedState(note.labels))

    async def _to_plugin(self, name: str) -> None:
        node, usual = await self._ready(name), await plan.default_mode(self.client)
        if shaky := [
            p
            for p in await self._pods(name)
            if p["status"].get("extendedResourceClaimStatus") and runs_kubelet_1_34(node)
        ]:
            raise GpuyardError(
                f"Kubernetes 1.34 would count their GPUs twice, so end these first: {_named(shaky)}"
            )
        note = SavedState((SavedState.of(node) or SavedState({MODE_LABEL: Mode.DP.value})).labels)
        labels = dict(note.labels)
        if (labelled_mode({MODE_LABEL: labels.get(MODE_LABEL) or ""}) or usual) == Mode.DRA:
            labels[MODE_LABEL] = Mode.DP.value
        if not self.dry_run:
            await self._switch(
                name, {"labels": labels, "annotations": annotation_patch(note)}, self._slices_gone
            )
            await self._until(name, self._plugin_started)
            await self._keep(name, None)

    async def _switch(
        self, name: str, metadata: Json, blocker: Callable[[Json], Awaitable[str | None]]
    ) -> None:
        """The scheduler learns late that one way has shut, and the kubelet would reject its pods."""
        try:
            await set_taint(self.client, name, TAINT, wanted=True, metadata=metadata)
            await self._until(name, blocker)
        finally:
            await set_taint(self.client, name, TAINT, wanted=False)

    async def _plugin_stopped(self, node: Json) -> str | None:
        if live := [name for name, count in device_plugins.offered(node).items() if count]:
            return f"a plugin still offers {some(live)}; if it is a vendor's, take its DaemonSet off the node"
        name = node["metadata"]["name"]
        free = [own for own in await cluster.gpus(self.client, name) if own.gpu.on_bus and _is_free(own.item)]
        return None if not free or await self._slices(name) else "its agent has published no slice yet"

    async def _forgotten(self, node: Json) -> str | None:
        """On Kubernetes 1.34, DRA serves no request for a resource that the Node still lists."""
        name, classes = node["metadata"]["name"], await self.client.list_or_none(DEVICE_CLASS.path()) or ()
        served = {own["spec"].get("extendedResourceName") for own in classes}
        if not (
            stale := [
                own for own in device_plugins.offered(node) if own in served and left_to_plugin(node, own)
            ]
        ):
            return None
        if old := [pod for pod in await self._pods(name) if plan.holds_from_plugin(pod)]:
            return f"claims work, but Kubernetes 1.34 serves {some(stale)} only after {_named(old)} has ended"
        note = SavedState.of(node) or SavedState({})
        if not (since := note.plugin_gone):
            await self._keep(name, SavedState(note.labels, since := int(time.time())))
        if time.time() < since + _FORGETTING_SECONDS:
            return f"claims work, and {some(stale)} will when the kubelet forgets the plugin, in five minutes"
        gone = dict.fromkeys(stale)
        await self.client.patch(
            f"{NODE.path(name=name)}/status", {"status": {"capacity": gone, "allocatable": gone}}
        )
        return None

    async def _slices_gone(self, node: Json) -> str | None:
        return (
            "its agent has not withdrawn its slices yet"
            if await self._slices(node["metadata"]["name"])
            else None
        )

    async def _plugin_started(self, node: Json) -> str | None:
        return (
            None
            if any(device_plugins.offered(node, "capacity").values()) and await self._is_serving(node)
            else "no device plugin offers its GPUs yet"
        )

    async def _is_serving(self, node: Json) -> bool:
        cards = await cluster.gpus(self.client, node["metadata"]["name"])
        return any(device_plugins.offered(node).values()) or not any(_is_free(own.item) for own in cards)

    async def _until(self, name: str, blocker: Callable[[Json], Awaitable[str | None]]) -> None:
        async def look() -> str | None:
            return await blocker(await self.client.get(NODE.path(name=name)))

        if state := await outwait(look, self.seconds, lambda text: self.say(f"{text} ({name})")):
            raise GpuyardError(state)

    async def _keep(self, name: str, note: SavedState | None) -> None:
        await self.client.patch(NODE.path(name=name), {"metadata": {"annotations": annotation_patch(note)}})

    async def _ready(self, name: str) -> Json:
        if not is_condition_true(node := await self.client.get(NODE.path(name=name)), "Ready"):
            raise GpuyardError("the node is not ready")
        return node

    async def _pods(self, name: str) -> list[Json]:
        return await cluster.list_required(
            self.client, POD, {"fieldSelector": f"spec.nodeName={name},{UNFINISHED_PODS_SELECTOR}"}
        )

    async def _slices(self, name: str) -> list[Json]:
        drivers = {own.driver for own in vendor_profiles().values()}
        listed = (
            await self.client.list_or_none(RESOURCE_SLICE.path(), {"fieldSelector": f"spec.nodeName={name}"})
            or ()
        )
        return [own for own in listed if own["spec"]["driver"] in drivers]


def _is_free(item: Json) -> bool:
    """One that a pod still has is offered the new way only afterwards."""
    taken = is_condition_true(item, "InUse") or is_condition_true(item, "Cordoned")
    return item["status"].get("phase") == "Ready" and not taken


def _named(pods: Sequence[Json]) -> str:
    return some(map(namespaced_name, pods))

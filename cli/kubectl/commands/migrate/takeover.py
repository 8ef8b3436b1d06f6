"""`migrate start` for one node: stops what served it, gives it its new mode, and checks the result.

Each step follows from the Node's labels, annotation and status, so an interrupted run can simply be repeated.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from gpuyard.allocator.device_plugins import gpu_resources, is_left_to_device_plugin
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ADVERTISING_ROLES, ClusterFacts
from gpuyard.cli.kubectl.commands.migrate.node_facts import NodeFacts, list_node_pods
from gpuyard.cli.kubectl.commands.migrate.node_move import NodeMove, common_offer, refuse
from gpuyard.cli.kubectl.commands.migrate.obstacles import takeover_obstacles
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer, read_offer
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState, Source, Step
from gpuyard.cli.kubectl.commands.migrate.selection import uses_device_plugin
from gpuyard.cli.kubectl.shared.other_stacks import stack_pods_on_node
from gpuyard.cli.kubectl.shared.output import join_names
from gpuyard.kube.kinds import DEVICE_CLASS, NODE
from gpuyard.kube.objects import Node
from gpuyard.kube.pods import namespaced_name
from gpuyard.vendors.other_stacks import clashing_switch_labels, switch_labels
from gpuyard.vendors.stack_components import SWITCHED_OFF, Role

# The kubelet remembers a stopped plugin for five minutes, which the Node does not show. The other 15 s are
# for its next status update.
_KUBELET_GRACE_SECONDS = 315
_DESTINATIONS = {Mode.DRA: "DRA", Mode.DP: "gpuyard's device plugin"}


def has_arrived(node: Node, target: Mode, cluster: ClusterFacts) -> bool:
    """Return whether the node has been moved to that mode and checked, and has stayed so."""
    saved = SavedState.of(node)
    labels = node["metadata"].get("labels", {})
    return (
        saved is not None
        and (saved.step, saved.target, cluster.mode_of(labels)) == (Step.DONE, target, target)
        and not (cluster.has_operator and _switched_on(labels))
    )


@dataclass(frozen=True)
class Takeover(NodeMove):
    target: Mode
    predicted: NodeOffer | None
    """What the plan expects the node to offer. It is None if the node continues a move that was planned."""

    async def run(self) -> str:
        facts = await self.read_facts()
        if not has_arrived(facts.node, self.target, self.cluster):
            refuse(takeover_obstacles(facts, self.cluster, force=self.options.force))
            saved = await self._state_to_move_with(facts)
            if self.options.dry_run:
                parts = (part for part in facts.components().values() if part.clashes and part.switch_label)
                roles = ", ".join(sorted({part.role for part in parts}))
                stopping = f", and stop the operator's {roles}" if roles else ""
                return f"would move to {_DESTINATIONS[self.target]}{stopping}"
            await self._move(facts, saved)
        return f"served by {_DESTINATIONS[self.target]}"

    async def _state_to_move_with(self, facts: NodeFacts) -> SavedState:
        saved = SavedState.of(facts.node)
        keys = (MODE_LABEL, OBSERVED_FOR_LABEL, *_switches(facts.labels))
        labels = {key: facts.labels.get(key) for key in keys}
        if saved and saved.is_moving_to(self.target):
            required = common_offer(saved.required, self.predicted) if self.predicted else saved.required
            # If a switch has been turned on since, its component has to be stopped again.
            step = Step.STOPPING if _switched_on(facts.labels) else saved.step
            return replace(saved, labels=labels | saved.labels, required=required, step=step)
        offer = await read_offer(self.client, facts.node)
        if saved and saved.step is not Step.DONE:
            offer = saved.offer  # In the middle of another move, the node may offer nothing.
        elif not (saved and self._goes_on_from(saved, facts)):
            saved = SavedState(
                labels, source=_source(facts), offer=offer, partitions=facts.partitions_digest()
            )
        return replace(
            saved,
            labels=labels | saved.labels,
            plugin_gone_at=0,
            target=self.target,
            step=Step.STOPPING,
            required=common_offer(offer, self.predicted or offer),
        )

    def _goes_on_from(self, finished: SavedState, facts: NodeFacts) -> bool:
        """After a second move, `migrate back` still leads to the other stack for as long as that exists."""
        is_ours = self.cluster.mode_of(facts.labels) is not Mode.NONE
        has_source = finished.source is Source.UNSPECIFIED or self.cluster.installed(*ADVERTISING_ROLES)
        return is_ours and bool(has_source)

    async def _move(self, facts: NodeFacts, saved: SavedState) -> None:
        is_others = self.cluster.mode_of(facts.labels) is Mode.NONE or facts.components(*ADVERTISING_ROLES)
        observes = saved.step is Step.STOPPING and bool(is_others)
        async with self.tainted(saved, _mode_labels(Mode.NONE) if observes else None):
            if saved.step is Step.STOPPING:
                await self._stop_other_stack(saved, observes=observes)
                saved = replace(saved, step=Step.STARTING)
            await self.save(saved, _mode_labels(self.target))
            await self.wait(self._plugin_stopped if self.target is Mode.DRA else self.plugin_started)
            if self.target is Mode.DRA:
                await self.wait(self._slices_published)
            # This wait can take as long as the old pods run, so the node is open to other pods meanwhile.
            has_stale_resources = bool(await self._stale_resources(await self.read_node(), saved))
            if not has_stale_resources:
                await self._check(saved)
        if has_stale_resources:
            await self.wait(self._stale_resources_removed)
            await self._check(saved)
        await self.save(replace(saved, step=Step.DONE, plugin_gone_at=0))

    async def _stop_other_stack(self, saved: SavedState, *, observes: bool) -> None:
        facts = await self.read_facts()  # A pod may have arrived just before the taint.
        refuse(takeover_obstacles(facts, self.cluster, force=self.options.force))
        switches = _switches(facts.labels)
        # The DRA driver goes last, since its validator and its exporter cannot end without it.
        last = set(switch_labels(Role.DRA_DRIVER))
        for labels in (switches - last, switches & last):
            if labels:
                await self.save(saved, dict.fromkeys(sorted(labels), SWITCHED_OFF))
                await self.wait(partial(self._components_stopped, labels))
        if observes and self.target is Mode.DP:
            # Otherwise what the Node still shows of the old plugin would pass for ours.
            await self.wait(self._plugin_stopped)

    async def _check(self, saved: SavedState) -> None:
        facts = await self.read_facts()
        if self.target is Mode.DP:
            old_pods = facts.claim_pods()
        else:
            old_pods = facts.plugin_pods() | (facts.claim_pods() - facts.pods_with_our_claims())
        if shortfall := await self.shortfall(saved.required, old_pods):
            raise GpuyardError(f"{shortfall}; `kubectl gpu migrate back {self.name}` undoes the move")

        node = await self.read_node()
        if switched_on := _switched_on(node["metadata"].get("labels", {})):
            raise GpuyardError(f"something has changed {join_names(switched_on)} during the move")
        offer = await read_offer(self.client, node)
        missing = offer.missing_resources(saved.offer)
        if missing and old_pods:
            self.warn(f"some GPUs are advertised only after {join_names(old_pods)} has ended")
        if foreseen := ([] if old_pods else missing) + offer.changed_labels(saved.offer):
            self.warn(f"as the plan foresaw, these differ: {'; '.join(foreseen)}")
        for pod, part in facts.components().items():
            if part.clashes:
                self.warn(f"take the {part.role} {pod} off the node yourself: it {part.component.clash}")

    async def _components_stopped(self, labels: Collection[str], _: Node) -> str | None:
        pods = await stack_pods_on_node(self.client, self.name)
        running = [pod.name for pod in pods if pod.recognized.switch_label in labels]
        return f"the operator still runs {join_names(running)}" if running else None

    async def _plugin_stopped(self, node: Node) -> str | None:
        if advertised := [resource for resource, count in gpu_resources(node).items() if count]:
            return (
                f"a device plugin still advertises {join_names(advertised)}; "
                "if it is a vendor's and no operator runs it, take its DaemonSet off the node"
            )
        return None

    async def _slices_published(self, _: Node) -> str | None:
        for pod in await stack_pods_on_node(self.client, self.name):
            if pod.recognized.role is Role.DRA_DRIVER:
                return f"the DRA driver {pod.name} still runs; take its DaemonSet off the node"
        if await self.has_slices(ours=False):
            return "the ResourceSlices of the vendor's DRA driver have not gone yet"
        if await self.has_free_gpu() and not await self.has_slices(ours=True):
            return "the agent has published no ResourceSlice yet"
        return None

    async def _stale_resources(self, node: Node, saved: SavedState) -> list[str]:
        """On Kubernetes 1.34, DRA serves no request for an extended resource that the Node still lists."""
        if self.target is not Mode.DRA:
            return []
        classes = await self.client.list_or_none(DEVICE_CLASS.path()) or ()
        # The class for a resource may appear only after the first device that has it.
        served_by_dra = {
            *saved.required.resources,
            *(item["spec"].get("extendedResourceName") for item in classes),
        }
        listed = gpu_resources(node)
        return [name for name in listed if name in served_by_dra and is_left_to_device_plugin(node, name)]

    async def _stale_resources_removed(self, node: Node) -> str | None:
        """Remove the stopped plugin's resources from the Node as soon as that is safe."""
        saved = SavedState.of(node) or SavedState({})
        stale = await self._stale_resources(node, saved)
        if not stale:
            return None
        if old_pods := list(filter(uses_device_plugin, await list_node_pods(self.client, self.name))):
            return (
                f"claims work, but Kubernetes 1.34 serves {join_names(stale)} "
                f"only after {join_names(map(namespaced_name, old_pods))} has ended"
            )
        if not saved.plugin_gone_at:
            saved = replace(saved, plugin_gone_at=int(time.time()))
            await self.save(saved)
        if time.time() < saved.plugin_gone_at + _KUBELET_GRACE_SECONDS:
            return (
                f"claims work, and requests for {join_names(stale)} will work in five minutes, "
                "when the kubelet forgets the plugin"
            )
        removed = dict.fromkeys(stale)
        await self.client.patch(
            f"{NODE.path(name=self.name)}/status", {"status": {"capacity": removed, "allocatable": removed}}
        )
        return None


def _mode_labels(mode: Mode) -> dict[str, str | None]:
    """With the mark left on, the controller would remove the mode once the operator's plugin has gone."""
    return {MODE_LABEL: mode.value, OBSERVED_FOR_LABEL: None}


def _switches(labels: Mapping[str, str]) -> set[str]:
    """Return the labels that have to be off. The operator and its managers keep only the value `false`."""
    present = labels.keys() & clashing_switch_labels()
    if present.intersection(switch_labels(Role.FEATURE_DISCOVERY)):
        # The operator adds this switch as soon as any label says that the node can do MIG.
        present.update(switch_labels(Role.MIG_MANAGER))
    return present


def _switched_on(labels: Mapping[str, str]) -> list[str]:
    return [key for key in clashing_switch_labels() if labels.get(key, SWITCHED_OFF) != SWITCHED_OFF]


def _source(facts: NodeFacts) -> Source:
    if facts.components(Role.DEVICE_PLUGIN):
        return Source.DEVICE_PLUGIN
    return Source.DRA_DRIVER if facts.components(Role.DRA_DRIVER) else Source.UNSPECIFIED

"""`migrate back` for one node: withdraws the agent's devices, and only then restores the earlier labels."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gpuyard.allocator.device_plugins import gpu_resources
from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MODE_LABEL, OBSERVED_FOR_LABEL, Mode, labelled_mode
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ADVERTISING_ROLES
from gpuyard.cli.kubectl.commands.migrate.node_facts import NodeFacts
from gpuyard.cli.kubectl.commands.migrate.node_move import NodeMove, common_offer, refuse
from gpuyard.cli.kubectl.commands.migrate.obstacles import return_obstacles
from gpuyard.cli.kubectl.commands.migrate.offer import read_offer
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState, Source, Step
from gpuyard.cli.kubectl.shared.other_stacks import stack_pods_on_node
from gpuyard.cli.kubectl.shared.output import join_names
from gpuyard.kube.objects import Node


@dataclass(frozen=True)
class _Destination:
    changes: Mapping[str, str | None]
    """The labels to write. None removes one."""
    labels: Mapping[str, str]
    """All the labels that the node then has."""
    is_other_stack: bool


@dataclass(frozen=True)
class Rollback(NodeMove):
    async def run(self) -> str:
        facts = await self.read_facts()
        saved = SavedState.of(facts.node)
        if not saved and facts.components(*ADVERTISING_ROLES):
            return "has not been moved"
        saved = saved or SavedState({MODE_LABEL: Mode.DP.value})
        destination = self._destination(facts, saved)
        server = "the vendor's DRA driver" if saved.source is Source.DRA_DRIVER else "a device plugin"
        if saved.step is not Step.RESTORED:
            self._refuse_obstacles(facts, saved, destination)
        if self.options.dry_run:
            return f"would move to {server}"
        if saved.step is not Step.RESTORED:
            saved = await self._restore_labels(facts, saved, destination)
        await self._check(saved, destination)
        await self.save(None)
        if saved.source is Source.DRA_DRIVER:
            # The kubelet told our agent of that claim's end, and we never write another driver's checkpoint.
            self.warn(
                "if a pod from before the move has ended since, the vendor's DRA driver still counts its "
                "GPUs as prepared, and refuses them to new pods until the node is rebooted"
            )
        return f"served by {server}"

    def _destination(self, facts: NodeFacts, saved: SavedState) -> _Destination:
        changes = dict(saved.labels)
        labels = _changed(facts.labels, changes)
        # The policy's mode may have changed since the labels were saved.
        mode = self.cluster.mode_of(labels)
        is_other_stack = (
            saved.source is not Source.UNSPECIFIED
            or mode is Mode.NONE
            or self.cluster.would_run(self.name, labels, *ADVERTISING_ROLES)
        )
        if is_other_stack and mode is not Mode.NONE:
            changes[MODE_LABEL] = Mode.NONE.value
        elif mode is Mode.DRA:
            changes[MODE_LABEL] = Mode.DP.value
        return _Destination(changes, _changed(facts.labels, changes), is_other_stack)

    def _refuse_obstacles(self, facts: NodeFacts, saved: SavedState, destination: _Destination) -> None:
        is_other_stack, force = destination.is_other_stack, self.options.force
        refuse(
            return_obstacles(
                facts, self.cluster, saved, destination.labels, to_other_stack=is_other_stack, force=force
            )
        )

    async def _restore_labels(
        self, facts: NodeFacts, saved: SavedState, destination: _Destination
    ) -> SavedState:
        if saved.step is Step.DONE:
            # What has changed while the node was ours, such as its driver, does not change back.
            current = await read_offer(self.client, facts.node)
            saved = replace(saved, required=common_offer(saved.offer, current))
        elif saved.step is not Step.WITHDRAWING:
            saved = replace(saved, required=saved.offer)
        restored = replace(saved, step=Step.RESTORED, plugin_gone_at=0)
        if saved.step is Step.STOPPING and labelled_mode(facts.labels) is Mode.NONE:
            await self.save(restored, destination.changes)  # The agent has advertised nothing yet.
            return restored

        withdrawing = replace(restored, step=Step.WITHDRAWING)
        async with self.tainted(saved):
            # A pod may have arrived just before the taint.
            self._refuse_obstacles(await self.read_facts(), saved, destination)
            if destination.is_other_stack:
                await self.save(withdrawing, {MODE_LABEL: Mode.NONE.value, OBSERVED_FOR_LABEL: None})
                await self.wait(self._slices_withdrawn)
                may_have_served = saved.target is Mode.DP or saved.source is not Source.UNSPECIFIED
                if may_have_served and not facts.components(*ADVERTISING_ROLES):
                    await self.wait(self._plugin_withdrawn)
                # The scheduler may have been about to allocate a claim all along.
                self._refuse_obstacles(await self.read_facts(), saved, destination)
            else:
                await self.save(withdrawing, destination.changes)
                await self.wait(self._slices_withdrawn)
            await self.save(restored, destination.changes)
        return restored

    async def _check(self, saved: SavedState, destination: _Destination) -> None:
        await self.wait(self._driver_started if saved.source is Source.DRA_DRIVER else self._plugin_returned)
        old_pods = () if destination.is_other_stack else (await self.read_facts()).claim_pods()
        shortfall = await self.shortfall(saved.required, old_pods)
        if shortfall and not self.options.force:
            raise GpuyardError(f"{shortfall}; its labels are restored, and --force accepts the difference")
        if shortfall:
            self.warn(shortfall)

    async def _slices_withdrawn(self, _: Node) -> str | None:
        return (
            "the agent has not withdrawn its ResourceSlices yet" if await self.has_slices(ours=True) else None
        )

    async def _plugin_withdrawn(self, node: Node) -> str | None:
        advertised = [resource for resource, count in gpu_resources(node).items() if count]
        return f"the agent has not withdrawn {join_names(advertised)} yet" if advertised else None

    async def _plugin_returned(self, node: Node) -> str | None:
        blocker = await self.plugin_started(node)
        pods = await stack_pods_on_node(self.client, self.name) if blocker else ()
        if plugins := [pod.name for pod in pods if pod.recognized.role.advertises_gpus]:
            # When any plugin of a resource stops, the kubelet drops that resource's other plugin too.
            return f"{blocker}; if {join_names(plugins)} has started and this lasts, delete that pod"
        return blocker

    async def _driver_started(self, _: Node) -> str | None:
        if await self.has_slices(ours=False):
            return None
        return "the vendor's DRA driver has published no ResourceSlice yet"


def _changed(labels: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in {**labels, **changes}.items() if value is not None}

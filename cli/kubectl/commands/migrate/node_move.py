"""What both directions of a move do to one node: they label it, taint it, and wait for what it offers."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gpuyard.allocator.device_classes import TYPE_ATTRIBUTE
from gpuyard.allocator.device_plugins import gpu_resources
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import MIGRATING_TAINT
from gpuyard.api.physicalgpu.names import ConditionType, Phase
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ClusterFacts
from gpuyard.cli.kubectl.commands.migrate.node_facts import NodeFacts
from gpuyard.cli.kubectl.commands.migrate.offer import NodeOffer, read_offer
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState, annotation_patch
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu, list_gpus
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.cli.kubectl.shared.waiting import wait_until_unblocked
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import NODE, RESOURCE_SLICE
from gpuyard.kube.node_taints import set_taint
from gpuyard.kube.objects import Node
from gpuyard.vendors.registry import vendor_profiles

SETTLE_SECONDS = 75
"""A node has this long to offer what it did. Node Feature Discovery reads its files once a minute."""

FindBlocker = Callable[[Node], Awaitable[str | None]]
"""Returns what a step still waits for, or None once it is done."""


@dataclass(frozen=True)
class MoveOptions:
    step_timeout: float
    dry_run: bool = False
    force: bool = False


@dataclass(frozen=True)
class NodeMove:
    session: Session
    client: Client
    cluster: ClusterFacts
    options: MoveOptions
    name: str

    async def read_node(self) -> Node:
        return await self.client.get(NODE.path(name=self.name))

    async def read_facts(self) -> NodeFacts:
        return await NodeFacts.read(self.client, self.name)

    async def save(self, state: SavedState | None, labels: Mapping[str, str | None] | None = None) -> None:
        """Write the state and the labels in one patch, so that they agree wherever the command is killed."""
        await self.client.patch(NODE.path(name=self.name), {"metadata": _metadata(state, labels)})

    @asynccontextmanager
    async def tainted(
        self, state: SavedState, labels: Mapping[str, str | None] | None = None
    ) -> AsyncIterator[None]:
        """Save the state, and keep new pods off the node for the length of the block.

        The scheduler learns of a change late, and the kubelet would reject pods sent for the old plugin.
        """
        try:
            await set_taint(
                self.client, self.name, MIGRATING_TAINT, wanted=True, metadata=_metadata(state, labels)
            )
            yield
        finally:
            await set_taint(self.client, self.name, MIGRATING_TAINT, wanted=False)

    async def wait(self, find_blocker: FindBlocker) -> None:
        if blocker := await self._poll(find_blocker, self.options.step_timeout):
            raise GpuyardError(blocker)

    async def wait_briefly(self, find_blocker: FindBlocker) -> str | None:
        """Wait for what either comes soon or never, and return the blocker that remains."""
        return await self._poll(find_blocker, min(self.options.step_timeout, SETTLE_SECONDS))

    async def _poll(self, find_blocker: FindBlocker, seconds: float) -> str | None:
        async def check_node() -> str | None:
            return await find_blocker(await self.read_node())

        def report(blocker: str) -> None:
            self.session.report_waiting(f"{blocker} ({self.name})")

        return await wait_until_unblocked(check_node, seconds, report)

    async def shortfall(self, required: NodeOffer, excused_by: Collection[str]) -> str | None:
        """Wait until the node offers what is required, and return how it differs if it never does.

        `excused_by` are the pods whose GPUs are rightly advertised only after they have ended.
        """

        async def find_difference(node: Node) -> str | None:
            offer = await read_offer(self.client, node)
            missing = [] if excused_by else offer.missing_resources(required)
            differences = missing + offer.changed_labels(required)
            return f"the node does not offer what it did ({'; '.join(differences)})" if differences else None

        return await self.wait_briefly(find_difference)

    async def plugin_started(self, node: Node) -> str | None:
        # With no free GPU, even a running plugin may have nothing allocatable.
        if any(gpu_resources(node, "capacity").values()) and (
            any(gpu_resources(node).values()) or not await self.has_free_gpu()
        ):
            return None
        return "no device plugin advertises the node's GPUs yet"

    async def has_free_gpu(self) -> bool:
        return any(map(_is_free, await list_gpus(self.client, self.name)))

    async def has_slices(self, *, ours: bool) -> bool:
        """Return whether the agent, or else a vendor's DRA driver, publishes GPUs of the node."""
        drivers = {profile.driver for profile in vendor_profiles().values()}
        query = {"fieldSelector": f"spec.nodeName={self.name}"}
        slices = await self.client.list_or_none(RESOURCE_SLICE.path(), query) or ()
        return any(
            (TYPE_ATTRIBUTE in device.get("attributes", {})) == ours
            for item in slices
            if item["spec"]["driver"] in drivers
            for device in item["spec"].get("devices", ())
        )

    def warn(self, text: str) -> None:
        self.session.warn(f"{self.name}: {text}")


async def lift_leftover_taints(client: Client, nodes: Iterable[Node]) -> None:
    """Lift the taints of a command that was killed. They must not stay even if the next one is refused."""
    for node in filter(has_taint, nodes):
        await set_taint(client, node["metadata"]["name"], MIGRATING_TAINT, wanted=False)


def refuse(obstacles: Iterable[str]) -> None:
    for obstacle in obstacles:
        raise GpuyardError(obstacle)


def has_taint(node: Node) -> bool:
    return any(taint["key"] == MIGRATING_TAINT for taint in node["spec"].get("taints", ()))


def common_offer(one: NodeOffer, other: NodeOffer) -> NodeOffer:
    """Return as much as both of them offer."""
    counts = {name: min(count, other.resources.get(name, 0)) for name, count in one.resources.items()}
    return NodeOffer(
        {name: count for name, count in counts.items() if count},
        {key: value for key, value in one.labels.items() if other.labels.get(key) == value},
    )


def _metadata(state: SavedState | None, labels: Mapping[str, str | None] | None) -> Json:
    return {"annotations": annotation_patch(state), "labels": dict(labels or {})}


def _is_free(physical: PhysicalGpu) -> bool:
    """A GPU that a pod still uses is advertised in the new mode only after that pod has ended."""
    return (
        physical.gpu.on_bus
        and physical.status.get("phase") == Phase.READY
        and not is_condition_true(physical.body, ConditionType.IN_USE)
        and not is_condition_true(physical.body, ConditionType.CORDONED)
    )

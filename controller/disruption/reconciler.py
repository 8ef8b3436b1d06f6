"""Carries out drains, and evicts the pods of unhealthy GPUs where the policy asks for it."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import aiohttp

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.health import CORDONED_TAINT, UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, group_by_node, names_in_use
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.disruption.drainer import TERMINATING, Drainer, EvictionPermission
from gpuyard.controller.disruption.gpu_pods import Finder, Occupancy
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.status import write_status
from gpuyard.controller.gpucordon import status as cordons
from gpuyard.controller.gpucordon.status import DrainProgress
from gpuyard.domain.cordon import Cordon, CordonTarget, cordon_targets
from gpuyard.domain.telemetry import Family, Series
from gpuyard.domain.text import join_truncated
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kube.kinds import GPU_CORDON
from gpuyard.runtime.events import EventRecorder

DRAIN, UNHEALTHY = "drain", "unhealthy"

_POLL_SECONDS, _SECONDS_A_BLOCKER = 2, 0.05
_RESYNC_SECONDS = 30
_NAMED = 5
_PREFIX = "gpuyard_controller"
_DISRUPTED = Family(f"{_PREFIX}_disruption_nodes", "gauge", "Nodes that count against the budget.")
_WAITING = Family(f"{_PREFIX}_disruption_waiting_nodes", "gauge", "Nodes whose evictions wait for it.")
_EVICTED = Family(f"{_PREFIX}_evictions_total", "counter", "Pods that were evicted.")


class EvictionReconciler:
    def __init__(
        self,
        client: Client,
        observer: ClusterCache,
        events: EventRecorder,
        namespace: str,
        changed: Callable[[], None],
    ) -> None:
        self.budget = DisruptionBudget(client, namespace)
        self.verdict: ConditionResult | None = None
        self.loop = ControlLoop("evictions", self._pass, _RESYNC_SECONDS, longest_wait=client.timeout * 6)
        self.evictor = Drainer(client, events)
        self._client = client
        self._observer = observer
        self._namespace = namespace
        self._changed = changed
        self._spec: PolicySpec | None = None
        self._is_policy_gone = False
        """Unlike a missing `_spec`, this is false until the policy has been read."""
        self._waiting: list[str] = []
        self._not_before = 0.0
        for index in (observer.cordons, observer.physical_gpus, observer.claims, observer.crds):
            index.on_change(lambda: observer.nudge(self.loop, leisure=2))

    def follow(self, spec: PolicySpec | None) -> None:
        if (spec, not spec) != (self._spec, self._is_policy_gone):
            self._spec, self._is_policy_gone = spec, not spec
            self.loop.trigger()

    async def run(self) -> None:
        """On the leader. Another may have led meanwhile."""
        self.budget.invalidate()
        try:
            async with aiohttp.ClientSession(auto_decompress=False) as session:
                self._finder = Finder(self._client, session, self._observer, self._namespace)
                await self.loop.run()
        finally:
            self._spec, self._is_policy_gone, self._waiting = None, False, []

    def series(self) -> Iterator[Series]:
        yield from ((_DISRUPTED, {}, len(self.budget.disrupted)), (_WAITING, {}, len(self._waiting)))
        yield from (
            (_EVICTED, {"cause": cause}, self.evictor.counts[cause])
            for cause in (DRAIN, UNHEALTHY, "maintenance")
        )

    async def _pass(self) -> None:
        if not (self._observer.physical_gpus.sync_count and self._observer.nodes.sync_count):
            return
        if not self._observer.knows(self._observer.cordons):
            return
        if (pause := self._not_before - time.monotonic()) > 0:  # Every pod in the fleet wakes us.
            self.loop.requeue_after(pause)
            if self.loop.problem not in (None, STARTING):
                raise GpuyardError(self.loop.problem)
            return
        needed = self._observer.cordons.size or (self._spec and self._spec.health.evict_pods)
        slots = [slot for slot in self._observer.physical_gpus.values() if slot.gpu] if needed else []
        used = names_in_use(slots, self._observer.claimed_gpus)
        draining = await self._cordons(slots, used)
        if self._is_policy_gone:  # Its deletion needs places, to restore runtimes and to unload a driver.
            await self.budget.release(DRAIN, lambda node, _: node not in draining)
            await self.budget.release(UNHEALTHY, lambda *_: True)
        if not (spec := self._spec):
            return
        try:
            for node in draining:  # Somebody has asked for these, so they do not wait for room.
                await self.budget.reserve(node, DRAIN, None)
            await self.budget.release(DRAIN, lambda node, _: node not in draining)
            self._show(await self._unhealthy(spec, slots, used))
        except GpuyardError as error:
            self.budget.invalidate()
            self._show(ConditionResult("False", "Failing", str(error)))
            raise

    async def _cordons(self, slots: Sequence[PhysicalGpuView], used: Collection[str]) -> set[str]:
        """Returns the nodes on which a drain's pods are ending. A drain that is blocked disrupts nothing."""
        items, named = self._observer.cordons.values(), dict[CordonTarget, list[PhysicalGpuView]]()
        for slot in slots if items else ():
            for target in cordon_targets(slot.node, slot.gpu) if slot.gpu else ():
                named.setdefault(target, []).append(slot)
        left = await asyncio.gather(
            *(self._cordon(i, named.get(Cordon.of(i).target, []), used) for i in items)
        )
        return set().union(*left)

    async def _cordon(self, item: Json, slots: Sequence[PhysicalGpuView], used: Collection[str]) -> set[str]:
        settled = cordons.is_drained(item, slots) and not any(slot.name in used for slot in slots)
        cordon = Cordon.of(item)
        due = group_by_node(filter(cordons.is_cordoned, slots)) if cordon.drain and not settled else {}
        permission = EvictionPermission(cordon.force, cordon.delete_empty_dir, "spec")
        pods, needs, doubt, nodes = dict[str, str](), dict[str, list[str]](), None, set()
        for node, own in due.items():
            found = await self._finder.find(node, own, CORDONED_TAINT)
            states = await self._evict(node, found, DRAIN, permission)
            pods, doubt = pods | states, doubt or found.doubt
            needs |= {occupant.name: permission.missing(occupant) for occupant in found.occupants}
            nodes |= {node} if TERMINATING in states.values() else set()
        status = cordons.status(item, slots, DrainProgress(pods, doubt, needs))
        await write_status(self._client, GPU_CORDON, item, status)
        return nodes

    async def _unhealthy(
        self, spec: PolicySpec, slots: Sequence[PhysicalGpuView], used: Collection[str]
    ) -> ConditionResult:
        """A node keeps its place until its GPUs are healed or cordoned. If it gave it up with its last
        pod, a driver that misreports would empty the whole fleet, one node after another.
        """
        # A cordon says that somebody has seen it, and has chosen whether to drain it. Its node may be down.
        seen = {Cordon.of(item).target for item in self._observer.cordons.values()}
        unseen = (
            s
            for s in filter(_is_unhealthy, slots)
            if s.gpu and seen.isdisjoint(cordon_targets(s.node, s.gpu))
        )
        sick = group_by_node(unseen) if spec.health.evict_pods else {}
        cooldown = spec.disruption.cooldown_seconds if spec.health.evict_pods else 0
        await self.budget.release(UNHEALTHY, lambda node, seconds: node not in sick and seconds >= cooldown)
        limit, waiting, blocked = (
            spec.disruption.max_unavailable_nodes(len({slot.node for slot in slots})),
            [],
            [],
        )
        permission = EvictionPermission.of(spec.disruption.pod_deletion, "disruption.podDeletion")
        for node, own in sorted(sick.items()):
            if not any(slot.name in used for slot in own):
                continue
            if len(
                self.budget.disrupted.keys() | {node}
            ) > limit and UNHEALTHY not in self.budget.disrupted.get(node, ()):
                waiting.append(node)
                continue
            found = await self._finder.find(node, own, UNHEALTHY_TAINT)
            # The place is kept for long, so a node takes it only once one of its pods would really go.
            states = await self._evict(node, found, UNHEALTHY, permission, dry_run=True)
            would_go = any(pod.living_pod and states[pod.name] == TERMINATING for pod in found.occupants)
            if would_go and await self.budget.reserve(node, UNHEALTHY, limit):
                states = await self._evict(node, found, UNHEALTHY, permission)
            blocked += [f"{pod}: {state}" for pod, state in states.items() if state != TERMINATING]
            blocked += [found.doubt] if found.doubt else []
        if blocked:  # The budget does not limit how many nodes are blocked, and each is asked in every pass.
            self._pause(_POLL_SECONDS + len(blocked) * _SECONDS_A_BLOCKER)
        self._waiting = waiting
        return _verdict(self.budget.disrupted, limit, waiting, blocked)

    async def _evict(
        self,
        node: str,
        found: Occupancy,
        cause: str,
        permission: EvictionPermission,
        *,
        dry_run: bool = False,
    ) -> dict[str, str]:
        if found.occupants or found.doubt:
            self._pause(_POLL_SECONDS)
        states = {
            occupant.name: await self.evictor.evict(node, occupant, cause, permission, dry_run=dry_run)
            for occupant in found.occupants
        }
        self.loop.report_progress()
        return states

    def _pause(self, seconds: float) -> None:
        self._not_before = time.monotonic() + seconds
        self.loop.requeue_after(seconds)

    def _show(self, verdict: ConditionResult) -> None:
        if verdict != self.verdict:
            self.verdict = verdict
            self._changed()


def _is_unhealthy(slot: PhysicalGpuView) -> bool:
    unhealthy = conditions_by_type(slot.item).get(ConditionType.HEALTHY, {}).get("status") == "False"
    return unhealthy and is_condition_true(slot.item, ConditionType.SELECTED)


def _verdict(
    places: Mapping[str, object], limit: int, waiting: Sequence[str], blocked: Sequence[str]
) -> ConditionResult:
    def some(names: Collection[str]) -> str:
        return join_truncated(sorted(names), _NAMED)

    used = f"{len(places)} of {limit} places in the budget are taken" + (
        f", by {some(places)}" if places else ""
    )
    if waiting:
        advice = "heal or cordon their GPUs, or raise disruption.maxUnavailable"
        return ConditionResult(
            "False", "BudgetUsedUp", f"pods are left on unhealthy GPUs of {some(waiting)}: {used}; {advice}"
        )
    return (
        ConditionResult("False", "Blocked", join_truncated(blocked, _NAMED, "; "))
        if blocked
        else ConditionResult("True", "Watching", used)
    )

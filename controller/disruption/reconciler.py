"""Evicts the pods of unhealthy GPUs if the policy sets `health.evictPods`, within the disruption budget."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client import Metric

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.health import UNHEALTHY_TAINT
from gpuyard.api.physicalgpu.names import ConditionType
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView, group_by_node, names_in_use
from gpuyard.controller.disruption.budget import Cause, shared_budget
from gpuyard.controller.disruption.drainer import Drainer, DrainOptions
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.domain.cordon import Cordon, CordonTarget, cordon_targets
from gpuyard.domain.metric_families import counter, gauge
from gpuyard.domain.text import join_truncated
from gpuyard.kube.conditions import conditions_by_type, is_condition_true
from gpuyard.kube.kinds import GPU_CORDON

_CONDITION = "EvictionReady"
_POLL_SECONDS = 2
_POLL_SECONDS_PER_BLOCKER = 0.05
_MAX_NAMED = 5


@dataclass
class _Progress:
    limit: int
    waiting_nodes: list[str] = field(default_factory=list)
    """The nodes for which the budget has no room."""
    blockers: list[str] = field(default_factory=list)
    has_pods_left: bool = False


class EvictionReconciler(Reconciler):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "evictions", resync_seconds=30, longest_wait=context.client.timeout * 6)
        self._budget = context.get(shared_budget)
        self._drainer = context.get(Drainer)
        self._cordons = self.cache.objects(GPU_CORDON)
        self._progress: _Progress | None = None
        self.watch(self.cache.policy, self._cordons, self.cache.physical_gpus, self.cache.claims, debounce=2)
        self._budget.on_release(self.trigger)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            # Another replica may change the budget before this one leads again.
            self._budget.invalidate()
            self._progress = None

    async def reconcile(self) -> None:
        spec = self.cache.policy.spec
        if not spec or self.cache.policy.terminating or not spec.health.evict_pods:
            # The policy's deletion needs room in the budget, to restore runtimes and to unload a driver.
            await self._budget.release(Cause.UNHEALTHY, lambda *_: True)
            self._progress = None
            return
        gpus = [view for view in self.cache.physical_gpus.values() if view.gpu]
        unhealthy = group_by_node(self._unhealthy_and_not_cordoned(gpus))
        # A node stays in the budget until its GPUs are healed or cordoned. If it left with its last pod, a
        # driver that misreports would empty the whole fleet, one node after another.
        cooldown = spec.disruption.cooldown_seconds
        unsettled = self._unsettled_nodes(unhealthy)
        await self._budget.release(
            Cause.UNHEALTHY, lambda node, seconds: node not in unsettled and seconds >= cooldown
        )

        progress = _Progress(spec.disruption.max_unavailable_nodes(len({view.node for view in gpus})))
        options = DrainOptions().allowing(spec.disruption.pod_deletion, "disruption.podDeletion")
        for node, node_gpus in sorted(unhealthy.items()):
            if names_in_use(node_gpus, self.cache.claimed_gpus):
                await self._evict_from(node, node_gpus, options, progress)
                self.loop.report_progress()
        self._progress = progress
        if progress.has_pods_left or progress.blockers:
            # The budget does not limit how many nodes are blocked, and each is asked in every reconcile.
            self.poll_after(_POLL_SECONDS + len(progress.blockers) * _POLL_SECONDS_PER_BLOCKER)

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        spec = self.cache.policy.spec
        if spec and not spec.health.evict_pods:
            return {}
        if self.failure:
            return {_CONDITION: ConditionResult("False", "Failing", self.failure)}
        return {_CONDITION: _condition(self._budget.disrupted, self._progress) if self._progress else None}

    def metrics(self) -> Iterable[Metric]:
        yield gauge(
            "gpuyard_controller_disruption_nodes",
            "Nodes that count against the disruption budget.",
            [({}, len(self._budget.disrupted))],
        )
        yield gauge(
            "gpuyard_controller_disruption_waiting_nodes",
            "Nodes whose evictions from unhealthy GPUs wait for room in the disruption budget.",
            [({}, len(self._progress.waiting_nodes) if self._progress else 0)],
        )
        yield counter(
            "gpuyard_controller_evictions_total",
            "Pods that the controller has evicted, by cause.",
            [({"cause": cause.value}, self._drainer.evictions[cause]) for cause in Cause],
        )

    async def tear_down(self, spec: PolicySpec) -> None:
        await self._budget.remove()

    def _unhealthy_and_not_cordoned(self, gpus: Iterable[PhysicalGpuView]) -> list[PhysicalGpuView]:
        """A person's cordon shows that they have seen the fault, and have chosen whether to drain the GPU.

        The GPUCordons are read, and not the GPU's condition, because the node's agent may be down.
        """
        cordoned = self._cordon_targets(of_remediations=False)
        return [
            view
            for view in gpus
            if _is_unhealthy(view) and view.gpu and cordoned.isdisjoint(cordon_targets(view.node, view.gpu))
        ]

    def _unsettled_nodes(self, unhealthy: Mapping[str, Sequence[PhysicalGpuView]]) -> set[str]:
        """A GPU that a remediation holds is settled once it is empty, so that it holds up no other node.

        A driver that misreports opens the circuit breaker, after which no further GPU is held.
        """
        held = self._cordon_targets(of_remediations=True)
        return {
            node
            for node, views in unhealthy.items()
            if names_in_use(views, self.cache.claimed_gpus)
            or any(view.gpu and held.isdisjoint(cordon_targets(node, view.gpu)) for view in views)
        }

    def _cordon_targets(self, *, of_remediations: bool) -> set[CordonTarget]:
        cordons = map(Cordon.from_object, self._cordons.values())
        return {cordon.target for cordon in cordons if bool(cordon.remediation) is of_remediations}

    async def _evict_from(
        self, node: str, gpus: Sequence[PhysicalGpuView], options: DrainOptions, progress: _Progress
    ) -> None:
        is_reserved = Cause.UNHEALTHY in self._budget.disrupted.get(node, ())
        if not is_reserved and not await self._budget.has_room(node, progress.limit):
            progress.waiting_nodes.append(node)
            return
        found = await self.context.consumers.on_node(node, gpus, UNHEALTHY_TAINT)
        # A reservation lasts long, so a node gets one only once one of its pods would really go.
        evictions = await self._drainer.drain(node, found.consumers, Cause.UNHEALTHY, options, dry_run=True)
        would_evict = any(consumer.living_pod and not blocker for consumer, blocker in evictions)
        if would_evict and await self._budget.reserve(node, Cause.UNHEALTHY, progress.limit):
            evictions = await self._drainer.drain(node, found.consumers, Cause.UNHEALTHY, options)
        progress.has_pods_left |= bool(evictions)
        progress.blockers += [f"{consumer.name}: {blocker}" for consumer, blocker in evictions if blocker]
        if found.doubt:
            progress.blockers.append(found.doubt)


def _is_unhealthy(view: PhysicalGpuView) -> bool:
    healthy = conditions_by_type(view.item).get(ConditionType.HEALTHY, {})
    return healthy.get("status") == "False" and is_condition_true(view.item, ConditionType.SELECTED)


def _condition(disrupted: Collection[str], progress: _Progress) -> ConditionResult:
    usage = f"the disruption budget has {len(disrupted)} of {progress.limit} nodes"
    if disrupted:
        usage += f" ({join_truncated(sorted(disrupted), _MAX_NAMED)})"
    if progress.waiting_nodes:
        waiting = join_truncated(progress.waiting_nodes, _MAX_NAMED)
        message = (
            f"pods are left on unhealthy GPUs of {waiting}: {usage}; "
            "heal or cordon the GPUs of the nodes in the budget, or raise disruption.maxUnavailable"
        )
        return ConditionResult("False", "BudgetUsedUp", message)
    if progress.blockers:
        return ConditionResult("False", "Blocked", join_truncated(progress.blockers, _MAX_NAMED, "; "))
    return ConditionResult("True", "Watching", usage)

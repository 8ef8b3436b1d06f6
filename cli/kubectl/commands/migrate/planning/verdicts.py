"""Judges each workload: does it still fit, and find room, where it did?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from gpuyard.cli.kubectl.commands.migrate.offer import is_gpu_resource
from gpuyard.cli.kubectl.commands.migrate.planning.capacity import Capacity, Demand, Supply
from gpuyard.cli.kubectl.commands.migrate.planning.cluster_view import (
    ClaimFit,
    ClusterView,
    Nodes,
    intersection,
)
from gpuyard.cli.kubectl.commands.migrate.planning.dependencies import Dependency, DependencyFinder
from gpuyard.cli.kubectl.commands.migrate.planning.forecast import Forecast
from gpuyard.cli.kubectl.commands.migrate.planning.pod_needs import PodNeeds
from gpuyard.cli.kubectl.commands.migrate.planning.workloads import PodGroup, Workload
from gpuyard.cli.kubectl.shared.output import counted


class Verdict(StrEnum):
    """These are in order from the worst to the best. The values appear in the plan's output."""

    BREAKS = "breaks"
    LOSES_NODES = "loses-nodes"
    LACKS_ROOM = "lacks-room"
    UNKNOWN = "unknown"
    CANNOT_RUN_TODAY = "cannot-run-today"
    WAITS = "waits"
    RUNS = "runs"

    @property
    def is_harmed(self) -> bool:
        return self in (Verdict.BREAKS, Verdict.LOSES_NODES, Verdict.LACKS_ROOM)

    @property
    def rank(self) -> int:
        return _RANKS[self]


_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}


@dataclass(frozen=True)
class Finding:
    needs: str
    verdict: Verdict
    outlook: str
    cure: str = ""


@dataclass(frozen=True)
class _Fit:
    dependencies: Sequence[Dependency]
    before: Demand
    after: Demand
    """Its nodes include any that a passing taint keeps pods off, since the taint may go after the move."""
    open_before: Nodes
    open_after: Nodes
    """The nodes that take the pod with all of their present taints."""


def judge(forecast: Forecast, workloads: Sequence[Workload]) -> Iterator[tuple[Workload, list[Finding]]]:
    """Yield the workloads that the move concerns, each with the worst finding for each of its needs."""
    groups = [group for workload in workloads for group in workload.groups]
    judgement = _Judgement(forecast, groups)
    for workload in workloads:
        worst: dict[str, Finding] = {}
        for group in workload.groups:
            # Admission may change what a template asks for, so its pods are the better evidence.
            is_idle_template = len(workload.groups) > 1 and not (group.nodes or group.unplaced)
            for finding in judgement.findings(group):
                if is_idle_template and finding.verdict is Verdict.CANNOT_RUN_TODAY:
                    continue
                if finding.needs not in worst or finding.verdict.rank < worst[finding.needs].verdict.rank:
                    worst[finding.needs] = finding
        if worst:
            yield workload, list(worst.values())


class _Judgement:
    def __init__(self, forecast: Forecast, groups: Sequence[PodGroup]) -> None:
        self._forecast = forecast
        self._finder = DependencyFinder(forecast)
        self._fit = cache(self._find_fit)
        self._supply = cache(lambda view, name: Supply(view.counts(name), is_gpu_resource(name)))
        self._claimed = cache(self._claimed_supply)
        self._before, self._after, staying = Capacity(), Capacity(), Capacity()
        for group in groups:
            fit = self._fit(group.needs)
            self._before.add(fit.before.on(fit.open_before), group.nodes, group.unplaced)
            staying.add(fit.after, group.nodes, 0)
        self._crowded: dict[PodGroup, list[str]] = {}
        self._is_anything_lost = bool(forecast.cut)
        for group in groups:
            fit = self._fit(group.needs)
            lost = fit.before.nodes - fit.after.nodes
            self._is_anything_lost |= bool(lost)
            crowded = [n for n in group.nodes if n in forecast.cut and staying.is_overcommitted(fit.after, n)]
            self._crowded[group] = crowded
            # A pod that cannot stay keeps running, but its replacement needs room elsewhere.
            kept = [node for node in group.nodes if node not in lost and node not in crowded]
            unplaced = group.unplaced + len(group.nodes) - len(kept)
            self._after.add(fit.after.on(fit.open_after), kept, unplaced)

    def findings(self, group: PodGroup) -> list[Finding]:
        fit = self._fit(group.needs)
        if not any(
            each.describe or each.is_unknown or each.is_gpu or each.before != each.after
            for each in fit.dependencies
        ):
            return []
        home = fit.before.nodes.union(group.nodes)
        concerned = (home | fit.after.nodes) & self._forecast.moved
        losses = {each.name: loss for each in fit.dependencies if (loss := self._loss(each, home, fit))}
        if not losses and (overall := self._overall(group, fit, concerned)):
            is_concerned = concerned or overall.verdict.is_harmed or not (home or fit.after.nodes)
            return [overall] if is_concerned else []
        if not (concerned or losses):
            return []
        findings = dict[str, Finding]()
        for each in fit.dependencies:
            if each.name in losses:
                findings[each.name] = losses[each.name]
            elif each.describe and (nodes := concerned & each.after):
                findings[each.name] = Finding(each.name, Verdict.RUNS, each.describe(min(nodes)))
        return list(findings.values())

    def _loss(self, dependency: Dependency, home: Nodes, fit: _Fit) -> Finding | None:
        if not dependency.explain_loss or dependency.is_unknown or dependency.before is dependency.after:
            return None
        lost = (home & dependency.before) - dependency.after
        if not lost:
            return None
        example = min(lost)
        what, cure = dependency.explain_loss(example)
        where = example if len(lost) == 1 else f"{example} and {counted(len(lost) - 1, 'more node')}"
        remaining = fit.after.nodes
        if not remaining:
            return Finding(dependency.name, Verdict.BREAKS, f"{what}, on {where}", cure)
        which = "other node" if remaining & self._forecast.moved else "unmoved node"
        outlook = f"{what}, on {where}; it would fit only on {counted(len(remaining), which)}"
        return Finding(dependency.name, Verdict.LOSES_NODES, outlook, cure)

    def _overall(self, group: PodGroup, fit: _Fit, concerned: Nodes) -> Finding | None:
        """Return what keeps a pod that loses no node from being passed. It is put down to its main need."""
        if unknown := next((each for each in fit.dependencies if each.is_unknown), None):
            return Finding(unknown.name, Verdict.UNKNOWN, f"it cannot be judged: {unknown.missing}")
        listed = [each for each in fit.dependencies if each.is_gpu or each.describe]
        if unpredicted := concerned & self._forecast.unpredicted:
            outlook = f"what {min(unpredicted)} will offer is not known"
            return Finding(listed[0].name, Verdict.UNKNOWN, outlook) if listed else None
        if not listed:
            return None
        name = listed[0].name
        if not fit.open_after:
            return Finding(name, Verdict.CANNOT_RUN_TODAY, f"it cannot run today either: {_obstacle(fit)}")
        return self._lack_of_room(name, group, fit) or self._wait(name, group, fit)

    def _lack_of_room(self, name: str, group: PodGroup, fit: _Fit) -> Finding | None:
        forecast = self._forecast
        if crowded := self._crowded[group]:
            outlook = f"{min(crowded)} would offer less than its pods have now"
            return Finding(name, Verdict.LACKS_ROOM, outlook, forecast.resource_cure(min(crowded), name))
        if not self._is_anything_lost:
            return None
        # The second round leaves out the unmoved nodes, which have room only until they move too.
        for nodes, outlook in (
            (
                forecast.before.names,
                "its nodes may be too small for it and for the pods that compete with it",
            ),
            (forecast.moved, "it may find room only on unmoved nodes"),
        ):
            before = fit.before.on(fit.open_before & nodes)
            after = fit.after.on(fit.open_after & nodes)
            if self._after.shortfall(after, group.dormant) > self._before.shortfall(before, group.dormant):
                cut = after.nodes & forecast.cut
                cure = forecast.resource_cure(min(cut), name) if cut else "mend the workloads that lose nodes"
                return Finding(name, Verdict.LACKS_ROOM, outlook, cure)
        return None

    def _wait(self, name: str, group: PodGroup, fit: _Fit) -> Finding | None:
        if not (group.unplaced or group.dormant):
            return None
        if self._after.shortfall(fit.after.on(fit.open_after), group.dormant):
            return Finding(
                name, Verdict.WAITS, "as today, its nodes may have too little free for all its pods"
            )
        if group.scheduler_message and fit.open_before:
            return Finding(name, Verdict.WAITS, f"it is Pending today: {group.scheduler_message:.200}")
        held = fit.open_after & self._forecast.held_by_plugin_pods
        if held and any(supply.is_gpu for supply, _ in fit.after.amounts):
            rest = fit.open_after - held
            if not rest or self._after.shortfall(fit.after.on(rest), group.dormant):
                outlook = (
                    f"new pods may have to wait until the device plugin's pods on {min(held)} have ended"
                )
                return Finding(name, Verdict.WAITS, outlook, "use --to dp, or end those pods")
        return None

    def _find_fit(self, needs: PodNeeds) -> _Fit:
        dependencies = self._finder.find(needs)
        view = self._forecast.before  # The move leaves no taint behind.
        lasting = view.tolerated(needs, lasting_only=True)
        before = intersection(lasting, [each.before for each in dependencies])
        after = intersection(lasting, [each.after for each in dependencies])
        tolerated = [view.tolerated(needs, lasting_only=False)]
        return _Fit(
            dependencies,
            Demand(self._amounts(view, needs), before),
            Demand(self._amounts(self._forecast.after, needs), after),
            intersection(before, tolerated),
            intersection(after, tolerated),
        )

    def _amounts(self, view: ClusterView, needs: PodNeeds) -> tuple[tuple[Supply, int], ...]:
        amounts = [(self._supply(view, name), amount) for name, amount in needs.resources.items()]
        if claims := {name: spec for name, spec in needs.claims.items() if spec is not None}:
            claim_fit = view.claim_fit(claims)
            if claim_fit.amount:
                amounts.append((self._claimed(claim_fit), claim_fit.amount))
        return tuple(amounts)

    def _claimed_supply(self, claim_fit: ClaimFit) -> Supply:
        return Supply(
            claim_fit.devices, bool(claim_fit.drivers & self._forecast.gpu_drivers), is_claimed=True
        )


def _obstacle(fit: _Fit) -> str:
    if lacking := next((each for each in fit.dependencies if not each.before), None):
        return lacking.missing or f"no node has {lacking.name}"
    if frozenset.intersection(*(each.before for each in fit.dependencies)):
        return "the nodes that suit it are cordoned or tainted"
    return "no one node has all that it needs"

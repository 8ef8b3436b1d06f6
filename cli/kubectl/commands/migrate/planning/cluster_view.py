"""Answers which nodes meet each of a pod's needs, in the cluster as it is or as it will be.

Nodes that are alike in what a question looks at are asked once, so a large fleet costs little more than a
small one.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from gpuyard.allocator.device import is_extended_resource, parse_amount
from gpuyard.allocator.errors import CelError, MissingClass, Unsupported
from gpuyard.allocator.requests import PodRequests, pod_requests
from gpuyard.allocator.search import MAX_DEVICES_PER_CLAIM, Rules, Search
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN
from gpuyard.cli.kubectl.commands.migrate.offer import resource_count, serving_class
from gpuyard.cli.kubectl.commands.migrate.planning.pod_needs import (
    KUBERNETES_TAINT_PREFIX,
    MILLI,
    REQUIRED,
    PodNeeds,
)
from gpuyard.kube.objects import Node, PodSpec, ResourceClaimSpec, Taint
from gpuyard.kube.scheduling import selects_node, tolerates

Nodes = frozenset[str]

_CORDON: Taint = {"key": f"{KUBERNETES_TAINT_PREFIX}unschedulable", "effect": "NoSchedule"}
_PASSING_TAINT_PREFIXES = (KUBERNETES_TAINT_PREFIX, f"{DOMAIN}/")


@dataclass(frozen=True, eq=False)
class ClaimFit:
    nodes: Nodes = frozenset()
    """The nodes that could satisfy the claims if nothing else were allocated."""
    devices: Mapping[str, int] = field(default_factory=dict)
    """For each of those nodes, how many devices the claims can choose from."""
    amount: int = 0
    """How many devices the claims take."""
    drivers: frozenset[str] = frozenset()
    """The drivers of the devices that match."""
    error: str = ""
    is_unknown: bool = False


class ClusterView:
    def __init__(self, snapshot: Snapshot, lingering: Mapping[str, Mapping[str, str]] | None = None) -> None:
        """`lingering` has, by node, labels that nothing maintains any more, and that may stay or go."""
        self.snapshot = snapshot
        self.names: Nodes = frozenset(snapshot.nodes)
        self._lingering = lingering or {}
        self._selected: dict[str, Nodes] = {}
        self._claim_fits: dict[str, ClaimFit] = {}
        self.counts = cache(self._counts)
        self.offering = cache(self._offering)
        self.with_label = cache(self._with_label)
        self._by_value = cache(self._group_by_value)
        self._by_labels = cache(self._group_by_labels)

    def labels(self, node: str) -> Mapping[str, str]:
        return self.snapshot.nodes[node]["metadata"].get("labels", {})

    def selected_by(self, node_selector: Mapping[str, str], terms: list[Json]) -> Nodes:
        """Return the nodes that pass a node selector and an affinity, with or without lingering labels."""
        if not terms:  # Thousands of pods may each select a host of their own.
            matching = (self._by_value(key).get(value, frozenset()) for key, value in node_selector.items())
            return intersection(self.names, matching)
        cache_key = json.dumps([node_selector, terms])
        if cache_key not in self._selected:
            keys = {each["key"] for term in terms for each in term.get("matchExpressions", ())}
            by_name = any(term.get("matchFields") for term in terms)
            affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
            spec: PodSpec = {"nodeSelector": dict(node_selector), "affinity": affinity}
            groups = self._by_labels(frozenset({*keys, *node_selector}), by_name)
            passing = (names for names in groups if self._passes(spec, names[0]))
            self._selected[cache_key] = frozenset().union(*passing)
        return self._selected[cache_key]

    def meeting(self, requirement: Json) -> Nodes:
        return self.selected_by({}, [{"matchExpressions": [requirement]}])

    def tolerated(self, needs: PodNeeds, *, lasting_only: bool) -> Nodes:
        """With `lasting_only`, ignore cordons and the like, and the taints that admission may tolerate."""

        def is_ignored(taint: Taint) -> bool:
            is_passing = taint["key"].startswith(_PASSING_TAINT_PREFIXES)
            return lasting_only and (is_passing or taint["key"] in needs.resources)

        groups = [
            names
            for taints, names in self._by_taints
            if all(is_ignored(taint) or tolerates(needs.tolerations, taint) for taint in taints)
        ]
        return self.names if len(groups) == len(self._by_taints) else frozenset().union(*groups)

    def claim_fit(self, claims: Mapping[str, ResourceClaimSpec]) -> ClaimFit:
        cache_key = json.dumps(list(claims.values()), sort_keys=True)
        if cache_key not in self._claim_fits:
            try:
                self._claim_fits[cache_key] = self._fit(pod_requests(self.snapshot, claims, {}))
            except (MissingClass, CelError, Unsupported) as error:
                is_unknown = isinstance(error, Unsupported)
                self._claim_fits[cache_key] = ClaimFit(error=str(error), is_unknown=is_unknown)
        return self._claim_fits[cache_key]

    def _fit(self, pod: PodRequests) -> ClaimFit:
        requests = [request for alternatives in pod.requests for request in alternatives]
        # Only the first alternative of a request is counted, and admin access takes no device.
        taking = [first for first, *_ in pod.requests if not first.admin_access]
        devices = {}
        drivers: set[str] = set()
        for node in self.names:
            search = Search(self.snapshot, pod)
            if search.fits(node, Rules(allocations=False)):
                devices[node] = min((search.max_allocatable(each, node) for each in taking), default=0)
                drivers.update(c.device.driver for each in requests for c in search.candidates(each, node))
        amount = sum(each.count or max(devices.values(), default=0) for each in taking)
        return ClaimFit(frozenset(devices), devices, amount, frozenset(drivers))

    def _counts(self, resource: str) -> Mapping[str, int]:
        """Return each node's amount of the resource, in the unit of `PodNeeds.resources`."""
        if is_extended_resource(resource):
            return {node: resource_count(self.snapshot, node, resource) for node in self.names}
        return {
            name: int(parse_amount(node.get("status", {}).get("allocatable", {}).get(resource, "0")) * MILLI)
            for name, node in self.snapshot.nodes.items()
        }

    def _offering(self, resource: str, amount: int) -> Nodes:
        """Return the nodes that could give one pod that much, if no other pod were there."""
        # DRA serves a pod's extended resources through one claim.
        exceeds_claim = is_extended_resource(resource) and amount > MAX_DEVICES_PER_CLAIM
        return frozenset(
            node
            for node, count in self.counts(resource).items()
            if count >= amount and not (exceeds_claim and serving_class(self.snapshot, node, resource))
        )

    def _with_label(self, key: str) -> Nodes:
        return frozenset(node for node in self.names if key in self.labels(node))

    def _passes(self, spec: PodSpec, node: str) -> bool:
        labels = self.labels(node)
        lingering = self._lingering.get(node)
        return selects_node(spec, node, labels) and (
            not lingering or selects_node(spec, node, {**lingering, **labels})
        )

    def _group_by_value(self, key: str) -> Mapping[str | None, Nodes]:
        groups = self._group(lambda node: self.labels(node).get(key))
        return {self.labels(names[0]).get(key): frozenset(names) for names in groups}

    def _group_by_labels(self, keys: frozenset[str], by_name: bool) -> list[list[str]]:
        def values(node: str) -> Hashable:
            labels, lingering = self.labels(node), self._lingering.get(node, {})
            return node if by_name else tuple((labels.get(key), lingering.get(key)) for key in keys)

        return self._group(values)

    @cached_property
    def _by_taints(self) -> list[tuple[list[Taint], Nodes]]:
        def key(node: str) -> Hashable:
            return tuple((t["key"], t.get("value"), t["effect"]) for t in _taints(self.snapshot.nodes[node]))

        return [(_taints(self.snapshot.nodes[names[0]]), frozenset(names)) for names in self._group(key)]

    def _group(self, key: Callable[[str], Hashable]) -> list[list[str]]:
        groups = defaultdict(list)
        for node in self.names:
            groups[key(node)].append(node)
        return list(groups.values())


def intersection(nodes: Nodes, others: Iterable[Nodes]) -> Nodes:
    """An existing set is returned where it can be, so that thousands of pods do not each hold a copy."""
    for other in others:
        if not nodes <= other:
            nodes = other if other <= nodes else nodes & other
    return nodes


def _taints(node: Node) -> list[Taint]:
    spec = node.get("spec", {})
    return [*spec.get("taints", ()), *([_CORDON] if spec.get("unschedulable") else [])]

"""Finds out why a pod's devices cannot be allocated.

It repeats the search with some of the scheduler's rules switched off. The rule that makes the difference is
the cause.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from gpuyard.allocator.device import CORDONED, NOT_READY, TAINTED, UNHEALTHY
from gpuyard.allocator.device_plugins import is_left_to_device_plugin
from gpuyard.allocator.errors import Unsupported
from gpuyard.allocator.requests import NO_CLAIM, DeviceRequest, PodRequests
from gpuyard.allocator.search import ALL_RULES, WITHOUT_CONSTRAINTS, Rules, Search
from gpuyard.allocator.snapshot import NO_NODE, Snapshot
from gpuyard.api.json_types import Json
from gpuyard.domain.text import join_truncated
from gpuyard.kube.objects import Node, PodSpec, Taint
from gpuyard.kube.scheduling import matches_any_term, selects_node, tolerates

# With the reasons in `device`, these are the keys of `Diagnosis.counts`.
_FREE = "free"
_IN_USE = "in use"
_ON_EXCLUDED_NODE = "on nodes that it may not use"

_MAX_NAMES = 5
_NO_RULES = Rules(allocations=False, taints=False, constraints=False)
_UNSCHEDULABLE: Taint = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_WAIT_ADVICE = "The pod will start when enough other pods have ended."


class Cause(StrEnum):
    NONE = "None"
    MISSING_CLAIM = "MissingClaim"
    MISSING_CLASS = "MissingClass"
    CEL_ERROR = "CELError"
    NO_MATCH = "NoMatch"
    ALL_IN_USE = "AllInUse"
    CORDONED = "Cordoned"
    UNHEALTHY = "Unhealthy"
    DEVICE_TAINTS = "DeviceTaints"
    TOO_FEW = "TooFewOnOneNode"
    CONSTRAINT = "UnmetConstraint"
    FRAGMENTED = "Fragmented"
    NODE_TAINTS = "NodeTaints"
    NODE_SELECTOR = "NodeSelector"
    KUEUE = "KueueQuota"
    PREPARE_FAILED = "PrepareFailed"
    # These are about a pod that has its GPUs.
    GPU_FAULT = "GPUFault"
    GPU_TRANSIENT_ERROR = "GPUTransientError"
    GPU_APPLICATION_ERROR = "GPUApplicationError"
    GPU_UNATTRIBUTED_ERROR = "GPUUnattributedError"
    GPU_EVICTED = "GPUEvicted"
    GPU_WARNING = "GPUWarning"
    GPU_CORDONED = "GPUCordoned"
    OTHER = "NotTheGPUs"
    UNKNOWN = "Unknown"


@dataclass(frozen=True)
class Diagnosis:
    """Its fields are keys in the JSON output of `kubectl gpu explain`."""

    cause: Cause
    message: str
    advice: str = ""
    fits: bool | None = None
    """Whether the pod's devices could be allocated now, or None if that was not worked out."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The number of devices in each state, among those that match the request that cannot be met."""


class _Obstacle(NamedTuple):
    cause: Cause
    explanation: str
    advice: str


def diagnose(
    snapshot: Snapshot, requests: PodRequests, pod: PodSpec, allocated_terms: Sequence[Sequence[Json]] = ()
) -> Diagnosis:
    """`allocated_terms` has the node selector terms of each of the pod's claims that is already allocated."""
    return _Diagnoser(snapshot, requests, pod, allocated_terms).run()


class _Diagnoser:
    def __init__(
        self,
        snapshot: Snapshot,
        requests: PodRequests,
        pod: PodSpec,
        allocated_terms: Sequence[Sequence[Json]],
    ) -> None:
        self._snapshot = snapshot
        self._requests = requests
        self._search = Search(snapshot, requests)
        # The nodes that the allocated claims permit, and among those the ones that the pod may use.
        self._nodes: list[str] = []
        self._usable: list[str] = []
        self._untolerated_taints: dict[str, Taint] = {}
        for name, node in snapshot.nodes.items():
            labels = node["metadata"].get("labels", {})
            if not all(matches_any_term(terms, name, labels) for terms in allocated_terms):
                continue
            self._nodes.append(name)
            if not selects_node(pod, name, labels):
                continue
            if taint := _first_untolerated_taint(pod, node):
                self._untolerated_taints[name] = taint
            else:
                self._usable.append(name)

    def run(self) -> Diagnosis:
        for alternatives in self._requests.requests:
            if self._matches_a_device(alternatives, [NO_NODE]):
                raise Unsupported("the pod asks for devices that are not tied to one node")
        for alternatives in self._requests.requests:
            if not self._matches_a_device(alternatives, self._nodes):
                return self._no_match(alternatives[0])
        if node := self._first_fit(ALL_RULES):
            return Diagnosis(Cause.NONE, f"The pod's devices are available on {node}.", fits=True)

        request = self._blocking_request()
        if request:
            counts = self._count_states(request)
            most = max((self._search.max_allocatable(request, node) for node in self._usable), default=0)
            summary = _summarize(request, counts, most)
            is_scattered = request.count is not None and most < request.count <= counts[_FREE]
        else:
            counts = Counter()
            summary = "The pod's claims are already allocated."
            is_scattered = False
        cause, explanation, advice = self._find_obstacle(request, counts, is_scattered=is_scattered)
        return Diagnosis(cause, f"{summary} {explanation}".strip(), advice, fits=False, counts=counts)

    def _matches_a_device(self, alternatives: Sequence[DeviceRequest], nodes: Sequence[str]) -> bool:
        # Every node is tried, because a selector that fails on any device stops the scheduler.
        matches = [self._search.candidates(request, node) for request in alternatives for node in nodes]
        return any(matches)

    def _first_fit(self, rules: Rules) -> str | None:
        return next((node for node in self._usable if self._search.fits(node, rules)), None)

    def _find_obstacle(
        self, request: DeviceRequest | None, counts: Counter[str], *, is_scattered: bool
    ) -> _Obstacle:
        """Try the causes in order, from the most permanent to the most temporary."""
        if not self._first_fit(_NO_RULES):
            return self._node_obstacle()
        constraints = _join(map(str, self._requests.constraints))
        if not self._first_fit(Rules(allocations=False, taints=False)):
            explanation = f"No combination of devices meets {constraints}, even when all are free."
            return _Obstacle(Cause.CONSTRAINT, explanation, "Relax that constraint in the claim.")
        if not self._first_fit(Rules(allocations=False)):
            return self._out_of_service_obstacle(request, counts)
        if self._first_fit(WITHOUT_CONSTRAINTS):
            return _Obstacle(
                Cause.CONSTRAINT, f"No combination of the free devices meets {constraints}.", _WAIT_ADVICE
            )
        if node := self._first_fit(Rules(placements=False)):
            explanation = f"{node} has enough free GPU memory, but other partitions split it up."
            return _Obstacle(Cause.FRAGMENTED, explanation, _WAIT_ADVICE)
        return _Obstacle(Cause.TOO_FEW if is_scattered else Cause.ALL_IN_USE, "", _WAIT_ADVICE)

    def _node_obstacle(self) -> _Obstacle:
        """Explain why no node that the pod may use would fit it, even if that node were empty."""
        usable = set(self._usable)
        would_fit = [
            node for node in self._nodes if node not in usable and self._search.fits(node, _NO_RULES)
        ]
        taints = [self._untolerated_taints[node] for node in would_fit if node in self._untolerated_taints]
        if taints:
            return _Obstacle(
                Cause.NODE_TAINTS,
                "The nodes with those devices have taints that the pod does not tolerate: "
                f"{_join(map(_format_taint, taints))}.",
                "Add a toleration to the pod, or have the nodes uncordoned.",
            )
        if would_fit:
            return _Obstacle(
                Cause.NODE_SELECTOR,
                "The pod's node selector or affinity rules out the nodes with those devices.",
                "Widen the pod's node selector or affinity.",
            )
        return _Obstacle(
            Cause.TOO_FEW,
            "No node has all the devices that the pod asks for, even when it is empty.",
            "Ask for fewer devices.",
        )

    def _out_of_service_obstacle(self, request: DeviceRequest | None, counts: Counter[str]) -> _Obstacle:
        faulty = counts[UNHEALTHY] + counts[NOT_READY]
        if request and counts[TAINTED] > counts[CORDONED] + faulty:
            return _Obstacle(
                Cause.DEVICE_TAINTS,
                f"The request does not tolerate {_join(self._untolerated_device_taints(request))}.",
                "Add a toleration to the claim's request, or have the taint removed.",
            )
        return _Obstacle(
            Cause.CORDONED if counts[CORDONED] > faulty else Cause.UNHEALTHY,
            "The pod would need devices that are out of service.",
            "Whoever is on call can see why with `kubectl gpu status`.",
        )

    def _untolerated_device_taints(self, request: DeviceRequest) -> set[str]:
        """Describe the taints that keep the request off its matching devices, with any rule that sets one."""
        descriptions = set()
        for node in self._nodes:
            for _, device, _ in self._search.candidates(request, node):
                for taint in device.body.get("taints", ()):
                    if not tolerates(request.tolerations, taint):
                        descriptions.add(_format_taint(taint))
                for rule in device.taint_rules:
                    if not tolerates(request.tolerations, rule.taint):
                        descriptions.add(f"{_format_taint(rule.taint)} of the DeviceTaintRule {rule.name}")
        return descriptions

    def _no_match(self, request: DeviceRequest) -> Diagnosis:
        if request.claim != NO_CLAIM:
            message = (
                f"No device of the class {request.class_name} matches the request {request.name} "
                f"of the claim {request.claim}."
            )
            advice = "Compare the request's selectors with what `kubectl gpu free` lists."
            return Diagnosis(Cause.NO_MATCH, message, advice, fits=False)
        resource = request.class_name
        stale = [
            name
            for name, node in self._snapshot.nodes.items()
            if name in self._snapshot.devices and is_left_to_device_plugin(node, resource)
        ]
        advice = ""
        if stale:
            advice = (
                f"A stopped device plugin has left a count of 0 for {resource} on {_join(stale)}, "
                "which keeps DRA from serving it there. `kubectl gpu migrate start` removes that count."
            )
        return Diagnosis(Cause.NO_MATCH, f"No node advertises {resource}.", advice, fits=False)

    def _blocking_request(self) -> DeviceRequest | None:
        """Return the first request that cannot be met even on its own, or else the pod's first request."""
        requests = self._requests.requests
        if len(requests) > 1:
            for alternatives in requests:
                alone = Search(self._snapshot, PodRequests([alternatives]))
                if not any(alone.fits(node) for node in self._usable):
                    return alternatives[0]
        return requests[0][0] if requests else None

    def _count_states(self, request: DeviceRequest) -> Counter[str]:
        """Count the matching devices by state. A shared one counts once, however many claims it can serve."""
        counts = Counter[str]()
        usable = set(self._usable)
        for node in self._nodes:
            for candidate in self._search.candidates(request, node):
                if reason := candidate.device.out_of_service_reason(request.tolerations):
                    counts[reason] += 1
                elif not self._search.allows((), candidate, WITHOUT_CONSTRAINTS):
                    counts[_IN_USE] += 1
                else:
                    counts[_FREE if node in usable else _ON_EXCLUDED_NODE] += 1
        return counts


def _first_untolerated_taint(pod: PodSpec, node: Node) -> Taint | None:
    taints = node["spec"].get("taints", [])
    if node["spec"].get("unschedulable"):
        taints = [*taints, _UNSCHEDULABLE]
    return next((taint for taint in taints if not tolerates(pod.get("tolerations", ()), taint)), None)


def _summarize(request: DeviceRequest, counts: Counter[str], most_on_a_node: int) -> str:
    if request.count is None:
        wanted = "all devices"
    else:
        wanted = "1 device" if request.count == 1 else f"{request.count} devices"
    # The devices in use come first, and the free ones last.
    states = sorted({*counts, _FREE}, key=lambda state: (state != _IN_USE, state == _FREE, state))
    breakdown = ", ".join(f"{counts[state]:,} {state}" for state in states)
    if most_on_a_node:
        breakdown += f" (at most {most_on_a_node} on any node)"
    matching = "1 device matches" if counts.total() == 1 else f"{counts.total():,} devices match"
    return f"The pod needs {wanted} of {request.class_name} on one node. {matching}: {breakdown}."


def _format_taint(taint: Taint) -> str:
    value = f"={taint['value']}" if taint.get("value") else ""
    return f"{taint['key']}{value}:{taint['effect']}"


def _join(names: Iterable[str]) -> str:
    return join_truncated(sorted(set(names)), _MAX_NAMES)

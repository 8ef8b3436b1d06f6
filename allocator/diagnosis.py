"""Why a pod's devices cannot be allocated: the first rule without which they could."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from gpuyard.allocator.cel import Unsupported
from gpuyard.allocator.device import TAINTED
from gpuyard.allocator.requests import DeviceRequest, PodRequests, left_to_plugin
from gpuyard.allocator.search import REAL, Rules, Search
from gpuyard.allocator.snapshot import Snapshot
from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.output import some
from gpuyard.kube.scheduling import matches_any_term, selects_node, tolerates

_FREE, _IN_USE, _ELSEWHERE = "free", "in use", "on nodes that it may not use"
_UNSELECTED = "its node selector or affinity"
_IDEAL = Rules(claims=False, service=False, constraints=False)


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
    OTHER = "NotTheGPUs"
    UNKNOWN = "Unknown"


@dataclass(frozen=True)
class Finding:
    cause: Cause
    message: str
    advice: str = ""
    fits: bool | None = None
    """Whether its devices could be allocated now, where that was worked out."""
    counts: Mapping[str, int] = field(default_factory=dict)


def diagnose(
    stock: Snapshot, demand: PodRequests, pod: Json, bound: Sequence[Sequence[Json]] = ()
) -> Finding:
    """`pod` is its spec, and `bound` has the node selector terms of its claims that are allocated."""
    search, needs = Search(stock, demand), [need for request in demand.requests for need in request]
    if any(search.matching(need, "") for need in needs):
        raise Unsupported("it asks for devices that are not tied to one node")
    barred = {
        name: _barrier(pod, node)
        for name, node in stock.nodes.items()
        if all(matches_any_term(terms, name, node["metadata"].get("labels", {})) for terms in bound)
    }
    usable = [name for name, barrier in barred.items() if not barrier]

    def where(rules: Rules, nodes: Sequence[str] = usable) -> str | None:
        return next((node for node in nodes if search.fits(node, rules)), None)

    for request in demand.requests:
        if not sum(len(search.matching(need, node)) for need in request for node in barred):
            return _no_match(stock, request[0])
    if node := where(REAL):
        return Finding(Cause.NONE, f"Its devices can be had on {node}.", fits=True)
    need = _scarcest(stock, demand, usable)
    counts, most = _census(search, need, barred) if need else (Counter[str](), 0)
    told = _told(need, counts, most) if need else "Its claims are allocated already."

    def found(cause: Cause, why: str, advice: str) -> Finding:
        return Finding(cause, f"{told} {why}".strip(), advice, False, counts)

    if not where(_IDEAL):
        barriers = [barrier for node, barrier in barred.items() if barrier and search.fits(node, _IDEAL)]
        if taints := [barrier for barrier in barriers if barrier != _UNSELECTED]:
            why = f"The nodes that have them have taints that it does not tolerate: {some(taints)}."
            return found(Cause.NODE_TAINTS, why, "Add a toleration, or have the nodes uncordoned.")
        if barriers:
            return found(
                Cause.NODE_SELECTOR,
                f"{_UNSELECTED.capitalize()} rules out the nodes that have them.",
                "Widen it.",
            )
        return found(Cause.TOO_FEW, "No node has all that it asks for, even when empty.", "Ask for fewer.")
    constraints = some(map(str, demand.constraints))
    if not where(Rules(claims=False, service=False)):
        return found(
            Cause.CONSTRAINT, f"No set of them meets {constraints}, even when all are free.", "Relax it."
        )
    if not where(Rules(claims=False)):
        if need and counts[TAINTED] > counts["cordoned"] + counts["unhealthy"] + counts["not ready"]:
            why = f"It does not tolerate {some(_device_taints(search, need, list(barred)))}."
            return found(
                Cause.DEVICE_TAINTS, why, "Add a toleration to its request, or have the taint lifted."
            )
        cause = (
            Cause.CORDONED
            if counts["cordoned"] > counts["unhealthy"] + counts["not ready"]
            else Cause.UNHEALTHY
        )
        return found(
            cause,
            "It needs some that are out of service.",
            "Whoever is on call can see why with `kubectl gpu status`.",
        )
    wait = "It starts when enough other pods have ended."
    if where(Rules(constraints=False)):
        return found(Cause.CONSTRAINT, f"No set of the free ones meets {constraints}.", wait)
    if node := where(Rules(places=False)):
        return found(Cause.FRAGMENTED, f"{node} has the room, but other partitions split it up.", wait)
    scattered = need and need.count and most < need.count <= counts[_FREE]
    return found(Cause.TOO_FEW if scattered else Cause.ALL_IN_USE, "", wait)


def _barrier(pod: Json, node: Json) -> str | None:
    if not selects_node(pod, node["metadata"]["name"], node["metadata"].get("labels", {})):
        return _UNSELECTED
    cordon = [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}] * node["spec"].get(
        "unschedulable", 0
    )
    taints = (
        own
        for own in (*node["spec"].get("taints", ()), *cordon)
        if not tolerates(pod.get("tolerations", ()), own)
    )
    return next(map(_spelled, taints), None)


def _device_taints(search: Search, need: DeviceRequest, nodes: Sequence[str]) -> list[str]:
    """Those that keep the request off devices that it matches, each with the rule that it comes from."""
    found = set()
    for device in (pick.device for node in nodes for pick in search.matching(need, node)):
        taints = [(taint, "") for taint in device.body.get("taints", ())]
        taints += [(rule.taint, f" of the DeviceTaintRule {rule.name}") for rule in device.rules]
        found |= {
            _spelled(taint) + source for taint, source in taints if not tolerates(need.tolerations, taint)
        }
    return sorted(found)


def _spelled(taint: Json) -> str:
    return f"{taint['key']}={taint.get('value', '')}".rstrip("=") + f":{taint['effect']}"


def _no_match(stock: Snapshot, need: DeviceRequest) -> Finding:
    if need.claim:
        message = f"No device of the class {need.wanted} matches the request {need.name} of {need.claim}."
        return Finding(Cause.NO_MATCH, message, "Compare its selectors with `kubectl gpu free`.", False)
    stale = [
        name
        for name, node in stock.nodes.items()
        if name in stock.devices and left_to_plugin(node, need.wanted)
    ]
    advice = (
        f"{some(stale)} still show 0 of it, from a device plugin; `kubectl gpu migrate start` mends that."
    )
    return Finding(Cause.NO_MATCH, f"No node offers {need.wanted}.", advice * bool(stale), False)


def _scarcest(stock: Snapshot, demand: PodRequests, usable: Sequence[str]) -> DeviceRequest | None:
    """The first that cannot be met even alone."""
    for request in demand.requests if len(demand.requests) > 1 else ():
        if not any(map(Search(stock, PodRequests([request])).fits, usable)):
            return request[0]
    return demand.requests[0][0] if demand.requests else None


def _census(
    search: Search, need: DeviceRequest, barred: Mapping[str, str | None]
) -> tuple[Counter[str], int]:
    """Each device counts once, however many claims it could serve."""
    counts, most = Counter[str](), 0
    for node, barrier in barred.items():
        for pick in search.matching(need, node):
            free = search.allows((), pick, Rules(constraints=False))
            counts[
                pick.device.withheld(need.tolerations)
                or ((_ELSEWHERE if barrier else _FREE) if free else _IN_USE)
            ] += 1
        most = max(most, 0 if barrier else search.max_allocatable(need, node))
    return counts, most


def _told(need: DeviceRequest, counts: Counter[str], most: int) -> str:
    order = sorted({*counts, _FREE}, key=lambda state: (state != _IN_USE, state == _FREE, state))
    parts = [f"{counts[state]:,} {state}" for state in order] + [f"at most {most} on any node"] * bool(most)
    needs = f"Needs {need.count or 'all'} of {need.wanted} on one node."
    return f"{needs} {counts.total():,} match: {', '.join(parts)}."

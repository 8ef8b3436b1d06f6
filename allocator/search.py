"""The scheduler's backtracking search for devices that satisfy a pod's requests on one node.

Each of the scheduler's rules can be switched off, which is how `diagnosis` finds the one that blocks a pod.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from gpuyard.allocator.device import CounterKey, Device
from gpuyard.allocator.errors import Unsupported
from gpuyard.allocator.requests import NO_CLAIM, DeviceRequest, PodRequests
from gpuyard.allocator.snapshot import Snapshot

MAX_DEVICES_PER_CLAIM = 32

_MAX_STEPS = 500_000
# A request may consume nothing of a shared device, and would then fit any number of times.
_MAX_COUNTED_SHARES = MAX_DEVICES_PER_CLAIM * 16


@dataclass(frozen=True)
class Rules:
    """The scheduler's rules that a search obeys."""

    allocations: bool = True
    """Devices and capacity that other claims have are not available."""
    taints: bool = True
    """Devices that are cordoned, unhealthy or tainted are not available."""
    constraints: bool = True
    """The claims' `matchAttribute` and `distinctAttribute` constraints must hold."""
    placements: bool = True
    """A partition needs its particular memory slices to be free, and not just as many slices."""


ALL_RULES = Rules()
WITHOUT_CONSTRAINTS = Rules(constraints=False)


class Candidate(NamedTuple):
    """A device that matches a request, with the capacity that the request would consume of it."""

    request: DeviceRequest
    device: Device
    consumption: Mapping[str, Decimal]


Chosen = tuple[Candidate, ...]


class Search:
    def __init__(self, snapshot: Snapshot, pod: PodRequests) -> None:
        self._snapshot = snapshot
        self._pod = pod
        self._candidates: dict[tuple[DeviceRequest, str], list[Candidate]] = {}
        self._free_counters_by_rules: dict[tuple[bool, bool], dict[CounterKey, Decimal]] = {}
        self._steps = 0

    def candidates(self, request: DeviceRequest, node: str) -> list[Candidate]:
        """Return the node's devices that match the request, whether or not they are free."""
        if (request, node) not in self._candidates:
            candidates = []
            for device in filter(request.selects, self._snapshot.devices.get(node, ())):
                consumption = device.consumption(request.capacity)
                if consumption is not None:
                    candidates.append(Candidate(request, device, consumption))
            self._candidates[request, node] = candidates
        return self._candidates[request, node]

    def fits(self, node: str, rules: Rules = ALL_RULES) -> bool:
        """Return whether all of the pod's requests can be satisfied on the node."""
        return self._satisfy(node, rules, self._pod.requests, ())

    def max_allocatable(self, request: DeviceRequest, node: str) -> int:
        """Count the matching devices that could be allocated together now, taken in the slices' order."""
        independent = 0
        chosen: Chosen = ()
        for candidate in self.candidates(request, node):
            if candidate.device.is_shared or candidate.device.counters:
                while self.allows(chosen, candidate, WITHOUT_CONSTRAINTS):
                    chosen += (candidate,)
                    if len(chosen) > _MAX_COUNTED_SHARES:
                        break
            elif self.allows((), candidate, WITHOUT_CONSTRAINTS):
                independent += 1
        return independent + len(chosen)

    def allows(self, chosen: Chosen, candidate: Candidate, rules: Rules) -> bool:
        """Return whether the candidate can be allocated in addition to those that are already chosen."""
        request, device, _ = candidate
        if rules.taints and device.out_of_service_reason(request.tolerations):
            return False
        same_device = [earlier for earlier in chosen if earlier.device is device]
        is_allocated = rules.allocations and device.claim_count > 0
        if device.is_shared:
            if not _has_capacity(candidate, same_device, rules):
                return False
        elif request.admin_access:
            if any(earlier.request.claim == request.claim for earlier in same_device):
                return False
        elif same_device or is_allocated:
            return False
        # A device consumes its counters only once, however many claims share it.
        already_counted = same_device or (device.is_shared and is_allocated)
        if device.counters and not already_counted and not self._has_counters(chosen, device, rules):
            return False
        return not rules.constraints or self._meets_constraints(chosen, candidate)

    def _satisfy(
        self, node: str, rules: Rules, requests: Sequence[Sequence[DeviceRequest]], chosen: Chosen
    ) -> bool:
        if not requests:
            return True
        for alternative in requests[0]:
            for extended in self._ways_to_satisfy(alternative, node, rules, chosen):
                if self._satisfy(node, rules, requests[1:], extended):
                    return True
        return False

    def _ways_to_satisfy(
        self, request: DeviceRequest, node: str, rules: Rules, chosen: Chosen
    ) -> Iterator[Chosen]:
        """Yield `chosen` extended by each combination of devices that satisfies the request."""
        candidates = self.candidates(request, node)
        if rules.taints:
            candidates = [candidate for candidate in candidates if not candidate.device.withdrawn_reason]
        count = len(candidates) if request.count is None else request.count
        if not count:
            return
        in_claim = sum(earlier.request.claim == request.claim for earlier in chosen)
        if request.claim != NO_CLAIM and in_claim + count > MAX_DEVICES_PER_CLAIM:
            return
        available = [candidate for candidate in candidates if self.allows(chosen, candidate, rules)]
        # A request for a number of devices can get the same shared device more than once.
        may_repeat = request.count is not None and any(candidate.device.is_shared for candidate in available)

        def choose(start: int, missing: int, chosen: Chosen) -> Iterator[Chosen]:
            if not missing:
                yield chosen
                return
            end = len(available) if may_repeat else len(available) - missing + 1
            for index in range(start, end):
                self._steps += 1
                if self._steps > _MAX_STEPS:
                    raise Unsupported("there are too many combinations of devices to try")
                candidate = available[index]
                if self.allows(chosen, candidate, rules):
                    next_start = index if may_repeat and candidate.device.is_shared else index + 1
                    yield from choose(next_start, missing - 1, (*chosen, candidate))

        yield from choose(0, count, chosen)

    def _has_counters(self, chosen: Chosen, device: Device, rules: Rules) -> bool:
        siblings = {earlier.device for earlier in chosen if earlier.device.counter_set == device.counter_set}
        needed: dict[CounterKey, Decimal] = {}
        for consumer in (device, *siblings):
            for counter, amount in consumer.counters.items():
                key = counter if rules.placements else _without_placement(counter)
                needed[key] = needed.get(key, 0) + amount
        free = self._free_counters(rules)
        return all(amount <= free.get(counter, 0) for counter, amount in needed.items())

    def _free_counters(self, rules: Rules) -> Mapping[CounterKey, Decimal]:
        cache_key = (rules.allocations, rules.placements)
        if cache_key not in self._free_counters_by_rules:
            free: dict[CounterKey, Decimal] = {}
            for counter, capacity in self._snapshot.counter_capacity.items():
                key = counter if rules.placements else _without_placement(counter)
                in_use = self._snapshot.counters_in_use.get(counter, 0) if rules.allocations else 0
                free[key] = free.get(key, 0) + capacity - in_use
            self._free_counters_by_rules[cache_key] = free
        return self._free_counters_by_rules[cache_key]

    def _meets_constraints(self, chosen: Chosen, candidate: Candidate) -> bool:
        for constraint in self._pod.constraints:
            if not constraint.applies_to(candidate.request):
                continue
            value = candidate.device.attribute(constraint.attribute)
            if value is None:
                return False
            for earlier in chosen:
                if constraint.applies_to(earlier.request):
                    differs = earlier.device.attribute(constraint.attribute) != value
                    if differs != constraint.distinct:
                        return False
        return True


def _has_capacity(candidate: Candidate, same_device: Sequence[Candidate], rules: Rules) -> bool:
    """Return whether a shared device has room for the candidate beside its other shares."""
    in_use = dict(candidate.device.consumed_capacity) if rules.allocations else {}
    for earlier in same_device:
        for name, amount in earlier.consumption.items():
            in_use[name] = in_use.get(name, 0) + amount
    return candidate.device.has_room(candidate.consumption, in_use)


@cache
def _without_placement(counter: CounterKey) -> CounterKey:
    """Merge a GPU's numbered memory slices into one counter, as if a partition could lie in any of them."""
    counter_set, name = counter
    return counter_set, re.sub("(?<=^memory-slice)-[0-9]+$", "", name)

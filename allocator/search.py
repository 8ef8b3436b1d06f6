"""Whether a demand can be met on a node: the scheduler's search, with any of its rules switched off."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from gpuyard.allocator.cel import Unsupported
from gpuyard.allocator.device import Counter, Device, anywhere
from gpuyard.allocator.requests import DeviceRequest, PodRequests
from gpuyard.allocator.snapshot import Snapshot

MAX_DEVICES = 32
"""Of one claim."""

_MAX_STEPS = 500_000


@dataclass(frozen=True)
class Rules:
    claims: bool = True
    """What others have is not to be had."""
    service: bool = True
    """Nor is what is cordoned, unhealthy or tainted."""
    constraints: bool = True
    places: bool = True
    """A partition needs its own memory slices, and not just as many."""


REAL = Rules()


class Pick(NamedTuple):
    need: DeviceRequest
    device: Device
    charge: Mapping[str, Decimal]


Picks = tuple[Pick, ...]


class Search:
    def __init__(self, stock: Snapshot, demand: PodRequests) -> None:
        self._stock = stock
        self._demand = demand
        self._matching: dict[tuple[DeviceRequest, str], list[Pick]] = {}
        self._left: dict[tuple[bool, bool], dict[Counter, Decimal]] = {}
        self._steps = 0

    def matching(self, need: DeviceRequest, node: str) -> list[Pick]:
        if (need, node) not in self._matching:
            selected = filter(need.selects, self._stock.devices.get(node, ()))
            charged = ((device, device.charge(need.capacity)) for device in selected)
            self._matching[need, node] = [Pick(need, *own) for own in charged if own[1] is not None]  # type: ignore[arg-type]
        return self._matching[need, node]

    def fits(self, node: str, rules: Rules = REAL) -> bool:
        return self._fill(node, rules, self._demand.requests, ())

    def max_allocatable(self, need: DeviceRequest, node: str) -> int:
        """How many could be had at once now, taken in the order in which the node offers them."""
        picks, rules = Picks(), replace(REAL, constraints=False)
        count = 0
        for pick in self.matching(need, node):
            if not (pick.device.is_shared or pick.device.counters):
                count += self.allows((), pick, rules)
            while (pick.device.is_shared or pick.device.counters) and self.allows(picks, pick, rules):
                picks += (pick,)
                if len(picks) > MAX_DEVICES * 16:  # It may consume nothing.
                    break
        return count + len(picks)

    def allows(self, picks: Picks, pick: Pick, rules: Rules) -> bool:
        need, device, charge = pick
        if rules.service and device.withheld(need.tolerations):
            return False
        same = [own for own in picks if own.device is device]
        if device.is_shared:
            before = [device.consumed] * rules.claims + [own.charge for own in same]
            if not device.has_room(
                charge, {name: Decimal(sum(b.get(name, 0) for b in before)) for name in charge}
            ):
                return False
        elif any(own.need.claim == need.claim or not need.admin for own in same) or (
            rules.claims and device.claims and not need.admin
        ):
            return False
        counted = same or (device.is_shared and device.claims and rules.claims)
        if device.counters and not counted and not self._has_counters(picks, device, rules):
            return False
        return not rules.constraints or self._agrees(picks, pick)

    def _fill(
        self, node: str, rules: Rules, requests: Sequence[Sequence[DeviceRequest]], picks: Picks
    ) -> bool:
        return not requests or any(
            self._fill(node, rules, requests[1:], more)
            for need in requests[0]
            for more in self._ways(need, node, rules, picks)
        )

    def _ways(self, need: DeviceRequest, node: str, rules: Rules, picks: Picks) -> Iterator[Picks]:
        listed = [pick for pick in self.matching(need, node) if not (rules.service and pick.device.withdrawn)]
        count = len(listed) if need.count is None else need.count
        if not count or (
            need.claim and count + sum(own.need.claim == need.claim for own in picks) > MAX_DEVICES
        ):
            return
        open_ = [pick for pick in listed if self.allows(picks, pick, rules)]
        again = need.count is not None and any(pick.device.is_shared for pick in open_)

        def choose(start: int, left: int, picks: Picks) -> Iterator[Picks]:
            if not left:
                yield picks
            for at in range(start, len(open_) - (0 if again else left - 1)) if left else ():
                self._steps += 1
                if self._steps > _MAX_STEPS:
                    raise Unsupported("there are too many ways to meet its requests")
                if self.allows(picks, open_[at], rules):
                    yield from choose(
                        at + (not (again and open_[at].device.is_shared)), left - 1, (*picks, open_[at])
                    )

        yield from choose(0, count, picks)

    def _has_counters(self, picks: Picks, device: Device, rules: Rules) -> bool:
        asked: dict[Counter, Decimal] = {}
        card = next(iter(device.counters))[:3]
        for own in (
            device,
            *{p.device for p in picks if p.device.counters and next(iter(p.device.counters))[:3] == card},
        ):
            for counter, amount in own.counters.items():
                key = counter if rules.places else anywhere(counter)
                asked[key] = asked.get(key, 0) + amount
        left = self._remaining(rules)
        return all(amount <= left.get(counter, 0) for counter, amount in asked.items())

    def _remaining(self, rules: Rules) -> Mapping[Counter, Decimal]:
        if (left := self._left.get((rules.claims, rules.places))) is None:
            left = self._left[rules.claims, rules.places] = {}
            for counter, amount in self._stock.capacity.items():
                key = counter if rules.places else anywhere(counter)
                left[key] = (
                    left.get(key, 0) + amount - (self._stock.spent.get(counter, 0) if rules.claims else 0)
                )
        return left

    def _agrees(self, picks: Picks, pick: Pick) -> bool:
        for constraint in (own for own in self._demand.constraints if own.binds(pick.need)):
            value = pick.device.attribute(constraint.attribute)
            others = (
                own.device.attribute(constraint.attribute) for own in picks if constraint.binds(own.need)
            )
            if value is None or any((other == value) == constraint.distinct for other in others):
                return False
        return True

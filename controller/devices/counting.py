"""Counts how many claims a slice's devices could serve at once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple

from gpuyard.api.json_types import Json
from gpuyard.controller.devices.device_classes import SelectorAttributes
from gpuyard.kube.quantities import parse_amount


@dataclass(frozen=True, slots=True)
class CountedDevice:
    """What counting needs to know of one device."""

    name: str
    traits: SelectorAttributes
    claims: int = 1
    """How many it could serve, if each takes the default amounts."""
    counter_set: str | None = None
    """Its card's, if it could be had in place of the whole card: a partition on demand, or the VFIO form."""
    counters: tuple[tuple[str, Decimal], ...] = ()
    card: str | None = None
    """The counter set that it shares with the other forms of its card, of which the whole card is one."""

    @classmethod
    def of(cls, device: Json, traits: SelectorAttributes) -> "CountedDevice":
        if "consumesCounters" not in device:
            return _interned(cls(device["name"], traits, _claims_served(device)))
        consumed = device["consumesCounters"][0]
        card = consumed["counterSet"]
        if ("type", "gpu") in traits:
            return _interned(cls(device["name"], traits, _claims_served(device), card=card))
        counters = tuple(
            (name, parse_amount(counter["value"])) for name, counter in consumed["counters"].items()
        )
        return _interned(cls(device["name"], traits, 1, card, counters, card))


@lru_cache(maxsize=4096)
def _interned(offer: CountedDevice) -> CountedDevice:
    """Devices are named by slot, so nodes of one model have equal offers and can share one copy."""
    return offer


def count_claims(
    offers: Iterable[CountedDevice], is_tainted: Callable[[CountedDevice], bool] = lambda _: False
) -> tuple[Counter[SelectorAttributes], Counter[SelectorAttributes]]:
    """The claims that the devices could serve, and those that their alternatives could."""
    devices, alternatives = Counter[SelectorAttributes](), Counter[SelectorAttributes]()
    cards: dict[str, list[CountedDevice]] = {}
    for offer in offers:
        if offer.counter_set is not None:
            cards.setdefault(offer.counter_set, []).append(offer)
        elif not is_tainted(offer):
            devices[offer.traits] += offer.claims
    for forms in cards.values():
        profiles: dict[SelectorAttributes, list[CountedDevice]] = {}
        for offer in filterfalse(is_tainted, forms):
            profiles.setdefault(offer.traits, []).append(offer)
        for traits, placements in profiles.items():
            alternatives[traits] += _at_once(placements, forms)
    return devices, alternatives


class AllocationOption(NamedTuple):
    """One way in which a card or a device can be had."""

    traits: SelectorAttributes
    claims: int
    is_alternative: bool = False


def count_options(
    offers: Iterable[CountedDevice], is_tainted: Callable[[CountedDevice], bool]
) -> Counter[frozenset[AllocationOption]]:
    """Counts a pool's hardware, each piece as the forms that exclude each other. Most have only one."""
    found = Counter[frozenset[AllocationOption]]()
    cards: dict[str, list[CountedDevice]] = {}
    for offer in offers:
        if offer.card is not None:
            cards.setdefault(offer.card, []).append(offer)
        elif not is_tainted(offer):
            found[frozenset([AllocationOption(offer.traits, offer.claims)])] += 1
    for card in cards.values():
        whole, alternatives = count_claims(card, is_tainted)
        forms = [AllocationOption(*item) for item in whole.items()] + [
            AllocationOption(*item, True) for item in alternatives.items()
        ]
        if forms:
            found[frozenset(forms)] += 1
    return found


def _at_once(placements: Sequence[CountedDevice], forms: Sequence[CountedDevice]) -> int:
    """How many of one profile's placements fit together. The card's largest form takes all that it has."""
    totals = dict(max(forms, key=lambda offer: len(offer.counters)).counters)
    # What only some of them use, such as a slice of memory, does not limit the others.
    common = dict(placements[-1].counters).keys() & totals.keys()
    limits = (int(totals[name] / used) for name, used in placements[0].counters if used and name in common)
    return min([len(placements), *limits])


def _claims_served(device: Json) -> int:
    capacities = device.get("capacity", {}).values() if device.get("allowMultipleAllocations") else ()
    defaults = [
        (parse_amount(c["value"]), parse_amount(c.get("requestPolicy", {}).get("default", c["value"])))
        for c in capacities
    ]
    return min((int(value / default) for value, default in defaults if default), default=1)

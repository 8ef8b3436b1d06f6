"""A device on offer, and what is left of it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Decimal
from functools import cache, cached_property

from gpuyard.api.health import CORDONED_TAINT, UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN, STANDARD_DOMAIN
from gpuyard.kube import quantities
from gpuyard.kube.scheduling import tolerates
from gpuyard.kube.taint_rules import TaintRule

Counter = tuple[str, str, str, str]
"""Driver, pool, set and name."""

amount = cache(quantities.parse_amount)

TAINTED = "tainted"
_TAINTS = {UNHEALTHY_TAINT: "unhealthy", CORDONED_TAINT: "cordoned"}


@dataclass(eq=False)
class Device:
    driver: str
    """Or a device plugin's resource."""
    pool: str
    node: str
    body: Json
    withdrawn: str | None = None
    """Why it is in no slice, if it is only known from its PhysicalGPU."""
    claims: int = 0
    consumed: dict[str, Decimal] = field(default_factory=dict)
    rules: list[TaintRule] = field(default_factory=list)
    """The DeviceTaintRules that select it."""

    @property
    def is_shared(self) -> bool:
        return bool(self.body.get("allowMultipleAllocations"))

    @property
    def slot(self) -> str:
        return self.text(f"{STANDARD_DOMAIN}/pciBusID")

    @property
    def model(self) -> str:
        model = self.text(f"{DOMAIN}/model") or self.text("productName") or self.text("model")
        return f"{model} {self.text('profile')}".strip()

    @cached_property
    def counters(self) -> dict[Counter, Decimal]:
        return dict(counters(self.driver, self.pool, self.body.get("consumesCounters", ()), "counterSet"))

    def attribute(self, name: str) -> Json | None:
        """`name` may have the driver's domain, which the slice may leave out."""
        listed: dict[str, Json] = self.body.get("attributes", {})
        return listed.get(name) or listed.get(name.removeprefix(f"{self.driver}/"))

    def text(self, name: str) -> str:
        return str((self.attribute(name) or {}).get("string", ""))

    def withheld(self, tolerations: list[Json]) -> str | None:
        for taint in self.body.get("taints", ()):
            if not tolerates(tolerations, taint):
                return _TAINTS.get(taint["key"], TAINTED)
        if self.rules and not all(tolerates(tolerations, rule.taint) for rule in self.rules):
            return TAINTED
        return self.withdrawn

    def charge(self, requests: Mapping[str, str]) -> dict[str, Decimal] | None:
        """What one claim would consume; None if the device could never give that much."""
        have, found = self.body.get("capacity", {}), {}
        if not requests.keys() <= have.keys():
            return None
        for name, capacity in have.items() if self.is_shared else ((name, have[name]) for name in requests):
            policy = capacity.get("requestPolicy", {})
            asked = amount(requests.get(name) or policy.get("default", capacity["value"]))
            if (rounded := _rounded(asked, policy) if name in requests else asked) is None:
                return None
            found[name] = rounded
        return found if self.has_room(found, {}) else None

    def has_room(self, charge: Mapping[str, Decimal], taken: Mapping[str, Decimal]) -> bool:
        have = self.body.get("capacity", {})
        return all(own + taken.get(name, 0) <= amount(have[name]["value"]) for name, own in charge.items())


def counters(driver: str, pool: str, sets: list[Json], key: str) -> Iterator[tuple[Counter, Decimal]]:
    for own in sets:
        for name, counter in own["counters"].items():
            yield (driver, pool, own[key], name), amount(counter["value"])


@cache
def anywhere(counter: Counter) -> Counter:
    """As if a card's memory slices were all alike, so that a partition could lie in any of them."""
    return (*counter[:3], re.sub("(?<=^memory-slice)-[0-9]+$", "", counter[3]))


def _rounded(asked: Decimal, policy: Json) -> Decimal | None:
    if values := policy.get("validValues"):
        return next((value for value in map(amount, values) if value >= asked), None)
    if not (allowed := policy.get("validRange")):
        return asked
    least, step = amount(allowed["min"]), amount(allowed.get("step", "0"))
    asked = max(asked, least)
    asked = least + ((asked - least) / step).to_integral_value(ROUND_CEILING) * step if step else asked
    return asked if "max" not in allowed or asked <= amount(allowed["max"]) else None

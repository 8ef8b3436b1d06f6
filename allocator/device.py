"""One device that a ResourceSlice or a device plugin advertises, and how much of it is allocated."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Decimal
from functools import cache, cached_property

from gpuyard.api.health import CORDONED_TAINT, UNHEALTHY_TAINT
from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN, STANDARD_DOMAIN
from gpuyard.kube import objects, quantities
from gpuyard.kube.scheduling import tolerates
from gpuyard.kube.taint_rules import TaintRule

CounterSetKey = tuple[str, str, str]
"""The driver, the pool and the name of a shared counter set. All partitions of a GPU share one set."""
CounterKey = tuple[CounterSetKey, str]
"""A counter set, and the name of one counter in it."""

# A fleet has thousands of devices but few distinct quantities.
parse_amount = cache(quantities.parse_amount)

# The reasons why a device is out of service. They are keys in the JSON output of `kubectl gpu explain`.
UNHEALTHY = "unhealthy"
CORDONED = "cordoned"
NOT_READY = "not ready"
TAINTED = "tainted"
_REASON_BY_TAINT = {UNHEALTHY_TAINT: UNHEALTHY, CORDONED_TAINT: CORDONED}


@dataclass(eq=False)
class Device:
    driver: str
    """The name of the DRA driver or, for a device plugin's device, of the extended resource."""
    pool: str
    node: str
    body: objects.Device
    withdrawn_reason: str | None = None
    """Why no slice lists the device, if it is known only from its PhysicalGPU."""
    claim_count: int = 0
    consumed_capacity: dict[str, Decimal] = field(default_factory=dict)
    taint_rules: list[TaintRule] = field(default_factory=list)
    """The DeviceTaintRules that select the device."""

    @property
    def is_shared(self) -> bool:
        return bool(self.body.get("allowMultipleAllocations"))

    @property
    def is_from_device_plugin(self) -> bool:
        return is_extended_resource(self.driver)

    @property
    def slot(self) -> str:
        """The device's PCI address."""
        return self._string_attribute(f"{STANDARD_DOMAIN}/pciBusID")

    @cached_property
    def model(self) -> str:
        """The GPU's model, followed by the profile if the device is a partition."""
        model = (
            self._string_attribute(f"{DOMAIN}/model")
            or self._string_attribute("productName")
            or self._string_attribute("model")
        )
        return f"{model} {self._string_attribute('profile')}".strip()

    @cached_property
    def counters(self) -> dict[CounterKey, Decimal]:
        """The amounts of shared counters that an allocation of the device consumes."""
        return parse_counters(self.driver, self.pool, self.body.get("consumesCounters", ()), "counterSet")

    @cached_property
    def counter_set(self) -> CounterSetKey | None:
        return next((counter_set for counter_set, _ in self.counters), None)

    def attribute(self, name: str) -> Json | None:
        """Look up an attribute. `name` may start with the driver's domain, which a slice may leave out."""
        attributes = self.body.get("attributes", {})
        return attributes.get(name) or attributes.get(name.removeprefix(f"{self.driver}/"))

    def out_of_service_reason(self, tolerations: Sequence[objects.Toleration]) -> str | None:
        """Return why a request with these tolerations cannot have the device, even if it is free."""
        for taint in self.body.get("taints", ()):
            if not tolerates(tolerations, taint):
                return _REASON_BY_TAINT.get(taint["key"], TAINTED)
        for rule in self.taint_rules:
            if not tolerates(tolerations, rule.taint):
                return TAINTED
        return self.withdrawn_reason

    def consumption(self, requested: Mapping[str, str]) -> dict[str, Decimal] | None:
        """Return the capacity that one request would consume, or None if the device can never give it."""
        if not requested and not self.is_shared:
            return {}
        capacities = self.body.get("capacity", {})
        if not requested.keys() <= capacities.keys():
            return None
        consumption = {}
        # A shared device also charges a request for each capacity that the request does not name.
        for name in capacities if self.is_shared else requested:
            policy = capacities[name].get("requestPolicy", {})
            if name in requested:
                amount = _round_up(parse_amount(requested[name]), policy)
            else:
                amount = parse_amount(policy.get("default", capacities[name]["value"]))
            if amount is None:
                return None
            consumption[name] = amount
        return consumption if self.has_room(consumption, {}) else None

    def has_room(self, consumption: Mapping[str, Decimal], in_use: Mapping[str, Decimal]) -> bool:
        capacities = self.body.get("capacity", {})
        return all(
            amount + in_use.get(name, 0) <= parse_amount(capacities[name]["value"])
            for name, amount in consumption.items()
        )

    def _string_attribute(self, name: str) -> str:
        return str((self.attribute(name) or {}).get("string", ""))


def is_extended_resource(name: str) -> bool:
    """Tell the name of an extended resource from that of a driver or a DeviceClass, which has no slash."""
    return "/" in name


def parse_counters(
    driver: str, pool: str, counter_sets: Iterable[Json], name_field: str
) -> dict[CounterKey, Decimal]:
    """Read `sharedCounters` or `consumesCounters`, which differ only in the field that names the set."""
    amounts = {}
    for counter_set in counter_sets:
        set_key = (driver, pool, counter_set[name_field])
        for name, counter in counter_set["counters"].items():
            amounts[set_key, name] = parse_amount(counter["value"])
    return amounts


def _round_up(amount: Decimal, policy: Json) -> Decimal | None:
    """Round up to an amount that the capacity's request policy allows. Return None if there is none."""
    if valid_values := policy.get("validValues"):
        return next((value for value in map(parse_amount, valid_values) if value >= amount), None)
    valid_range = policy.get("validRange")
    if not valid_range:
        return amount
    minimum = parse_amount(valid_range["min"])
    step = parse_amount(valid_range.get("step", "0"))
    amount = max(amount, minimum)
    if step:
        amount = minimum + ((amount - minimum) / step).to_integral_value(ROUND_CEILING) * step
    if "max" in valid_range and amount > parse_amount(valid_range["max"]):
        return None
    return amount

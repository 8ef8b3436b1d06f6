"""Puts the taints of DeviceTaintRules on the devices that they select, as the scheduler does."""

from collections.abc import Iterable, Mapping

from gpuyard.allocator.device import Device
from gpuyard.api.json_types import Json
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing

FORBIDDEN = (
    "You may not list DeviceTaintRules, so a GPU that one of them taints counts as in service. "
    "The ClusterRole gpuyard-tenant allows it."
)


def apply(listing: TaintRuleListing, devices: Iterable[Device], classes: Mapping[str, Json]) -> list[str]:
    """It returns a sentence for each thing that it could not take into account."""
    caveats = [FORBIDDEN] if listing.forbidden else []
    pools: dict[tuple[str, str], list[Device]] = {}
    for device in devices if listing.rules else ():
        pools.setdefault((device.driver, device.pool), []).append(device)
    for rule in listing.rules:
        if rule.device_class and rule.device_class not in classes:
            continue
        of_class = (
            classes[rule.device_class].get("spec", {}).get("selectors", ()) if rule.device_class else ()
        )
        expressions = [*(entry["cel"]["expression"] for entry in of_class), *rule.expressions]
        named = [
            device
            for pool, members in pools.items()
            if rule.covers_pool(*pool)
            for device in members
            if rule.covers_device(device.body["name"])
        ]
        if expressions:
            caveats += _taint_selected(rule, named, expressions)
        else:
            for device in named:
                device.rules.append(rule)
    return caveats


def _taint_selected(rule: TaintRule, devices: Iterable[Device], expressions: Iterable[str]) -> list[str]:
    # The CEL library is slow to load, and `kubectl gpu status` has no other use for it.
    from gpuyard.allocator.cel import CelError, Unsupported, selector

    try:
        tests = [selector(expression) for expression in expressions]
    except Unsupported as error:
        return [f"The DeviceTaintRule {rule.name} is left out, as {error}."]
    for device in devices:
        try:
            if all(test(device) for test in tests):
                device.rules.append(rule)
        except CelError:
            continue  # The scheduler, too, leaves a device untainted if a selector fails on it.
    return []

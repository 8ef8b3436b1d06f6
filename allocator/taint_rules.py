"""Puts the taints of DeviceTaintRules on the devices that they select, as the scheduler does."""

from collections.abc import Iterable, Mapping

from gpuyard.allocator.device import Device
from gpuyard.allocator.errors import CelError, Unsupported
from gpuyard.kube.objects import DeviceClass
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing

FORBIDDEN_NOTE = (
    "You may not list DeviceTaintRules, so a GPU that one of them taints counts as in service. "
    "The ClusterRole gpuyard-tenant allows it."
)


def apply_taint_rules(
    listing: TaintRuleListing, devices: Iterable[Device], classes: Mapping[str, DeviceClass]
) -> list[str]:
    """Attach each rule to its devices. Return a sentence for whatever could not be taken into account."""
    caveats = [FORBIDDEN_NOTE] if listing.forbidden else []
    if not listing.rules:
        return caveats
    pools: dict[tuple[str, str], list[Device]] = {}
    for device in devices:
        pools.setdefault((device.driver, device.pool), []).append(device)
    for rule in listing.rules:
        expressions = list(rule.expressions)
        if rule.device_class:
            if rule.device_class not in classes:
                continue
            class_selectors = classes[rule.device_class].get("spec", {}).get("selectors", ())
            expressions = [selector["cel"]["expression"] for selector in class_selectors] + expressions
        candidates = []
        for (driver, pool), pool_devices in pools.items():
            if rule.covers_pool(driver, pool):
                candidates += [device for device in pool_devices if rule.covers_device(device.body["name"])]
        if expressions:
            caveats += _taint_matching(rule, candidates, expressions)
        else:
            for device in candidates:
                device.taint_rules.append(rule)
    return caveats


def _taint_matching(rule: TaintRule, devices: Iterable[Device], expressions: Iterable[str]) -> list[str]:
    # The CEL library is slow to load, and `kubectl gpu status` has no other use for it.
    from gpuyard.allocator.cel import compile_selector

    try:
        selectors = [compile_selector(expression) for expression in expressions]
    except Unsupported as error:
        return [f"The DeviceTaintRule {rule.name} is ignored here, because {error}."]
    for device in devices:
        try:
            if all(selector(device) for selector in selectors):
                device.taint_rules.append(rule)
        except CelError:
            continue  # The scheduler, too, leaves a device untainted if a selector fails on it.
    return []

"""Computes the `deviceClassMappings` under which Kueue counts each GPU once and can admit every class.

Two arguments recur. `mapped` is Kueue's present mapping, from a DeviceClass to the name of a quota.
`overlaps` has, for each kind of GPU in the cluster, the DeviceClasses through which it can be claimed.
"""

from collections.abc import Collection, Iterable, Mapping

from gpuyard.allocator.device_classes import NEUTRAL_CLASS, whole_gpu_classes
from gpuyard.allocator.resource_classes import class_name
from gpuyard.api.gpuclass.names import CLASS_DOMAIN
from gpuyard.api.names import DOMAIN
from gpuyard.vendors.registry import VENDORS, vendor_profiles

GPU_QUOTA = f"{DOMAIN}/gpu"
WHOLE_GPU_CLASSES = tuple(device_class.name for device_class in whole_gpu_classes(VENDORS))
RESOURCE_CLASSES = {
    profile.driver: class_name(vendor, profile.upstream.class_resource)
    for vendor, profile in vendor_profiles().items()
    if profile.upstream.partition_class
}
"""The class that may take over a whole-GPU class's extended resource, by the name of the latter."""

# Kueue refuses to start with more than these.
MAX_NAMES = 16
MAX_CLASSES_PER_NAME = 8
TOO_MANY = (
    f"Kueue accepts only {MAX_NAMES} names of {MAX_CLASSES_PER_NAME} classes each, which is too few; "
    "narrow the filters of the GPUClasses, or have fewer of them select the same GPU"
)


def has_quota_per_vendor(mapped: Mapping[str, str]) -> bool:
    """Return whether each vendor has a quota of its own, which rules out the vendor-neutral class."""
    names = [mapped.get(name) for name in WHOLE_GPU_CLASSES if name != NEUTRAL_CLASS]
    return NEUTRAL_CLASS not in mapped and all(names) and len(set(names)) == len(names)


def needed(overlaps: Iterable[Collection[str]], mapped: Mapping[str, str]) -> list[str]:
    """Return the classes that Kueue has to know, which are those that have a GPU."""
    optional = {NEUTRAL_CLASS} if has_quota_per_vendor(mapped) else set()
    return sorted({name for classes in overlaps for name in classes} - optional, key=_order)


def advise(overlaps: Iterable[Collection[str]], mapped: Mapping[str, str]) -> dict[str, str]:
    """Return the quota name that each class should be mapped to. Existing names are kept where possible."""
    advice: dict[str, str] = {}
    for group in _quota_groups(overlaps, mapped)[:MAX_NAMES]:
        present = {mapped[name] for name in group if name in mapped}
        can_keep_name = len(present) == 1 and present.isdisjoint(advice.values())
        quota = present.pop() if can_keep_name else _default_name(group)
        advice |= dict.fromkeys(group[:MAX_CLASSES_PER_NAME], quota)
    # A class can take a resource over only once Kueue knows it, so it is advised before it exists.
    for whole, successor in RESOURCE_CLASSES.items():
        if whole in advice and list(advice.values()).count(advice[whole]) < MAX_CLASSES_PER_NAME:
            advice.setdefault(successor, advice[whole])
    return advice


def fix(advice: Mapping[str, str], mapped: Mapping[str, str]) -> str | None:
    """Return what to change in Kueue's configuration, or None if it already follows the advice."""
    if advice.items() <= mapped.items():
        return None
    return f"Replace its entries for these classes with these lines, and restart it:\n{mapping_lines(advice)}"


def mapping_lines(advice: Mapping[str, str]) -> str:
    """Return the advice as YAML for Kueue's configuration."""
    lines = ["resources:", "  deviceClassMappings:"]
    for quota in dict.fromkeys(advice.values()):
        classes = ", ".join(name for name in advice if advice[name] == quota)
        lines += [f"  - name: {quota}", f"    deviceClassNames: [{classes}]"]
    return "\n".join(lines)


def is_variant(device_class: str) -> bool:
    """Return whether the DeviceClass was generated for a GPUClass."""
    return device_class.endswith(f".{CLASS_DOMAIN}")


def _quota_groups(overlaps: Iterable[Collection[str]], mapped: Mapping[str, str]) -> list[list[str]]:
    """Return the groups of classes that should each share one quota name."""
    sets = [set(classes) for classes in overlaps]
    if has_quota_per_vendor(mapped):
        sets = [classes - {NEUTRAL_CLASS} for classes in sets]
    else:
        sets.append(set(WHOLE_GPU_CLASSES))
    groups: list[list[str]] = []
    for group in _connected(sets):
        if len(group) <= MAX_CLASSES_PER_NAME:
            groups.append(group)
            continue
        # The group is too large for one name. Its GPUClasses get their own, and take their GPUs with them.
        variants = set(filter(is_variant, group))
        groups.append([name for name in group if name not in variants])
        groups += _connected(classes & variants for classes in sets)
    return [group for group in groups if group]


def _connected(sets: Iterable[set[str]]) -> list[list[str]]:
    """Join the sets that have a class in common."""
    groups: list[set[str]] = []
    for classes in filter(None, sets):
        joined = classes.union(*(group for group in groups if group & classes))
        groups = [*(group for group in groups if not group & classes), joined]
    return sorted((sorted(group, key=_order) for group in groups), key=lambda group: _order(group[0]))


def _order(name: str) -> tuple[bool, bool, int, str]:
    """Sort the plainest classes first, because Kueue's limits cut the last ones off."""
    is_plain = name in WHOLE_GPU_CLASSES or name in RESOURCE_CLASSES.values()
    return not is_plain, is_variant(name), name.count("."), name


def _default_name(group: list[str]) -> str:
    if NEUTRAL_CLASS in group:
        return GPU_QUOTA
    if is_variant(group[0]):
        # The class's extended resource is short enough to be a quota name, which the class's name may not be.
        return f"{CLASS_DOMAIN}/{group[0].removesuffix(f'.{CLASS_DOMAIN}')}"
    return f"dra.{group[0]}"

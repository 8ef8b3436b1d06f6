"""The `deviceClassMappings` under which Kueue counts each GPU once and can admit claims of every class."""

from collections.abc import Collection, Iterable, Mapping

from gpuyard.api.gpuclass.names import CLASS_DOMAIN
from gpuyard.api.names import DOMAIN
from gpuyard.controller.devices import device_classes
from gpuyard.vendors.registry import VENDORS

GPU_QUOTA = f"{DOMAIN}/gpu"
NEUTRAL_CLASS = f"gpu.{DOMAIN}"
WHOLE_GPU_CLASSES = tuple(device_class.name for device_class in device_classes.whole_gpu_classes(VENDORS))

# Kueue refuses to start with more.
MAX_NAMES, MAX_CLASSES_A_NAME = 16, 8
TOO_MANY = (
    f"Kueue takes {MAX_NAMES} names of {MAX_CLASSES_A_NAME} classes each, which is too few; "
    "narrow the filters of the GPUClasses, or have fewer of them select one GPU"
)


def has_quota_per_vendor(mapped: Mapping[str, str]) -> bool:
    """Whether each vendor has a quota of its own, which rules out the class that spans them."""
    names = [mapped.get(name) for name in WHOLE_GPU_CLASSES if name != NEUTRAL_CLASS]
    return NEUTRAL_CLASS not in mapped and all(names) and len(set(names)) == len(names)


def needed(overlaps: Iterable[Collection[str]], mapped: Mapping[str, str]) -> list[str]:
    """The classes that Kueue has to know, which are those with a GPU."""
    optional = {NEUTRAL_CLASS} if has_quota_per_vendor(mapped) else set()
    return sorted({name for classes in overlaps for name in classes} - optional, key=_order)


def advise(overlaps: Iterable[Collection[str]], mapped: Mapping[str, str]) -> dict[str, str]:
    """The quota's name by class. Each of `overlaps` has the classes through which one GPU can be had."""
    sets = [set(classes) for classes in overlaps]
    sets = (
        [s - {NEUTRAL_CLASS} for s in sets]
        if has_quota_per_vendor(mapped)
        else [*sets, set(WHOLE_GPU_CLASSES)]
    )
    groups: list[list[str]] = []
    for group in _connected(sets):
        if len(group) <= MAX_CLASSES_A_NAME:
            groups.append(group)
        else:  # The GPUClasses then get names of their own, and take their GPUs with them.
            variants = set(filter(is_variant, group))
            groups += [[c for c in group if c not in variants], *_connected(s & variants for s in sets)]
    advice: dict[str, str] = {}
    for group in [group for group in groups if group][:MAX_NAMES]:
        present = {mapped[name] for name in group if name in mapped}
        kept = present - set(advice.values()) if len(present) == 1 else ()
        advice |= dict.fromkeys(group[:MAX_CLASSES_A_NAME], next(iter(kept), _default_name(group)))
    return advice


def fix(advice: Mapping[str, str], mapped: Mapping[str, str]) -> str | None:
    """Returns None if Kueue's configuration already follows the advice."""
    if advice.items() <= mapped.items():
        return None
    return f"Replace its entries for these classes with these lines, and restart it:\n{mapping_lines(advice)}"


def mapping_lines(advice: Mapping[str, str]) -> str:
    lines = ["resources:", "  deviceClassMappings:"]
    for quota in dict.fromkeys(advice.values()):
        classes = ", ".join(name for name in advice if advice[name] == quota)
        lines += [f"  - name: {quota}", f"    deviceClassNames: [{classes}]"]
    return "\n".join(lines)


def is_variant(device_class: str) -> bool:
    """Whether it is one of a GPUClass's DeviceClasses."""
    return device_class.endswith(f".{CLASS_DOMAIN}")


def _connected(sets: Iterable[set[str]]) -> list[list[str]]:
    """Joins the sets that have a class in common."""
    groups: list[set[str]] = []
    for classes in filter(None, sets):
        joined = classes.union(*(group for group in groups if group & classes))
        groups = [*(group for group in groups if not group & classes), joined]
    return sorted((sorted(group, key=_order) for group in groups), key=lambda group: _order(group[0]))


def _order(device_class: str) -> tuple[bool, bool, int, str]:
    """The plainest classes come first, since the limits cut the last ones off."""
    return (
        device_class not in WHOLE_GPU_CLASSES,
        is_variant(device_class),
        device_class.count("."),
        device_class,
    )


def _default_name(group: list[str]) -> str:
    """For a GPUClass it is the extended resource, which is short enough for a name."""
    if NEUTRAL_CLASS in group:
        return GPU_QUOTA
    variant = group[0].removesuffix(f".{CLASS_DOMAIN}")
    return f"{CLASS_DOMAIN}/{variant}" if is_variant(group[0]) else f"dra.{group[0]}"

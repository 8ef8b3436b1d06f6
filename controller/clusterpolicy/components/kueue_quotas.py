"""What there is to share among the queues, and each one's share.

Kueue keeps a separate account for each resource name, so a GPU may add to only one of them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from gpuyard.api.modes import Mode
from gpuyard.api.names import INTEGRATED
from gpuyard.controller.cache.views import SliceView
from gpuyard.controller.clusterpolicy.components import builtin_device_classes, gpu_classes
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.devices import counting, device_classes
from gpuyard.controller.devices.counting import AllocationOption
from gpuyard.controller.devices.device_classes import CLASSES_ATTRIBUTE, DeviceClass, SelectorAttributes
from gpuyard.controller.kueue.config import KueueConfig
from gpuyard.controller.kueue.mappings import GPU_QUOTA, WHOLE_GPU_CLASSES, has_quota_per_vendor

_SHIPPED = KueueConfig(dict.fromkeys(WHOLE_GPU_CLASSES, GPU_QUOTA))


@dataclass(frozen=True)
class Quotas:
    totals: Mapping[str, int]
    """By Kueue's name for them. A name whose GPUs all count under other names has 0."""
    overlaps: Sequence[Sequence[str]]
    """For each kind of GPU on offer, the classes through which it can be had."""


def gpu_quotas(snapshot: Snapshot) -> Quotas:
    """A GPU counts for the narrowest of its classes that Kueue knows."""
    stored = snapshot.kueue_config
    config = stored if stored and not stored.problem else _SHIPPED
    usual = device_classes.whole_gpu_classes(snapshot.spec.vendors)
    ranked = [*gpu_classes.generated(snapshot), *usual, *builtin_device_classes.special(snapshot)]
    resources = {c.name: name for c in usual if (name := _extended_resource(snapshot, c))}
    # Kueue admits no claim of an unmapped class, but charges its extended resource under its own name.
    charged = [config.quota_names, resources]
    if not has_quota_per_vendor(config.quota_names):
        charged.append(_SHIPPED.quota_names)  # The queues are then ready for the mapping that is advised.

    totals, integrated, overlaps = Counter[str](), Counter[str](), []
    for reached, count in _hardware(snapshot, ranked):
        overlaps.append(list(dict.fromkeys(name for name, _ in reached)))
        known = next((names for names in charged if any(name in names for name, _ in reached)), {})
        if options := [(known[name], form) for name, form in reached if name in known]:
            quota, first = options[0]
            # Kueue charges 1 for a claim of any size, so a card counts by its largest form under the name.
            claims = min(form.claims for name, form in options if name == quota)
            totals.update({name: 0 for name, _ in options})
            (integrated if (INTEGRATED, True) in first.traits else totals)[quota] += claims * count
    # Beside discrete cards, an integrated GPU would entitle a team to one more of those.
    totals.update({name: count for name, count in integrated.items() if not totals[name]})

    # Kueue charges a class's extended resource to the class, even where a device plugin will serve it.
    renamed = {
        resource: config.quota_names[name]
        for name, resource in resources.items()
        if name in config.quota_names and config.maps_extended_resources
    }
    for resource, count in snapshot.plugin_gpus.items():
        if count:
            totals[renamed.get(resource, resource)] += count
    return Quotas(dict(sorted(totals.items())), overlaps)


def _extended_resource(snapshot: Snapshot, device_class: DeviceClass) -> str | None:
    """The one that the class has in the cluster, which is what Kueue looks at."""
    if device_class.name in snapshot.foreign_classes:
        return snapshot.foreign_classes[device_class.name]
    return device_class.resource if snapshot.extended_resources and Mode.DRA in snapshot.modes else None


def _hardware(
    snapshot: Snapshot, ranked: Sequence[DeviceClass]
) -> Iterator[tuple[list[tuple[str, AllocationOption]], int]]:
    """Yields each kind of GPU, as its classes and their forms with the whole card first, and its count."""
    # Without this index, each class would be tried on every kind of device.
    by_token: dict[object, list[int]] = {None: []}
    for rank, device_class in enumerate(ranked):
        for token in next(
            (need.values for need in device_class.matches if need.attribute == CLASSES_ATTRIBUTE), [None]
        ):
            by_token.setdefault(token, []).append(rank)

    @cache
    def ranks(traits: SelectorAttributes) -> list[int]:
        candidates = (*by_token[None], *by_token.get(dict(traits).get(CLASSES_ATTRIBUTE, ""), ()))
        return [rank for rank in candidates if ranked[rank].selects(traits)]

    for forms, count in _choices(snapshot).items():
        pairs = [(rank, form) for form in forms for rank in ranks(form.traits)]
        pairs.sort(key=lambda pair: (pair[1].is_alternative, pair[0]))
        yield [(ranked[rank].name, form) for rank, form in pairs], count


def _choices(snapshot: Snapshot) -> Counter[frozenset[AllocationOption]]:
    """The forms of one card may be in several slices, so this goes by pool."""
    pools: dict[tuple[str, str], list[SliceView]] = {}
    for item in snapshot.current_slices:
        pools.setdefault((item.driver, item.pool), []).append(item)
    found = Counter[frozenset[AllocationOption]]()
    # Nodes of one model have the very same offers, so each model is worked out once.
    by_model: dict[frozenset[int], Counter[frozenset[AllocationOption]]] = {}
    for items in pools.values():
        devices = [offer for item in items for offer in item.untainted]
        if is_tainted := snapshot.taint_test(items[0]):
            found.update(counting.count_options(devices, is_tainted))
        else:
            if (model := frozenset(map(id, devices))) not in by_model:
                by_model[model] = counting.count_options(devices, lambda _: False)
            found.update(by_model[model])
    return found


def shares(snapshot: Snapshot, gpus: Mapping[str, int], queues: int) -> list[dict[str, str]]:
    """Each queue's quotas, as quantities."""
    found: list[dict[str, str]] = [{} for _ in range(queues)]
    dealt = 0
    for name, total in gpus.items():
        # The remainders go round, or the first queue would get one more of every name.
        for position, quotas in enumerate(found):
            quotas[name] = str(share(total, (position - dealt) % queues, queues))
        dealt += total
    # Kueue admits nothing that asks for a resource which its queue does not cover, or has none of.
    millicores = int(sum(node.cpu for node in snapshot.gpu_nodes) * 1000)
    memory = int(sum(node.memory for node in snapshot.gpu_nodes))
    for name, total, unit in (("cpu", millicores, "m"), ("memory", memory, "")):
        for position, quotas in enumerate(found if total else ()):
            quotas[name] = f"{max(share(total, position, queues), 1)}{unit}"
    return found


def share(total: int, position: int, queues: int) -> int:
    return total // queues + (position < total % queues)

"""Counts what Kueue's queues have to share, and computes each queue's share.

Kueue keeps a separate account for each resource name, so a GPU must add to only one of them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from gpuyard.allocator.device_classes import (
    CLASSES_ATTRIBUTE,
    DeviceClass,
    SelectorAttributes,
)
from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.allocator.kueue.mappings import (
    GPU_QUOTA,
    RESOURCE_CLASSES,
    WHOLE_GPU_CLASSES,
    has_quota_per_vendor,
)
from gpuyard.api.modes import Mode
from gpuyard.api.names import INTEGRATED
from gpuyard.controller.cache.views import SliceView
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.devices.counting import AllocationOption, count_options

_RECOMMENDED_CONFIG = KueueConfig(dict.fromkeys((*WHOLE_GPU_CLASSES, *RESOURCE_CLASSES.values()), GPU_QUOTA))
"""The mappings of charts/peers/kueue.yaml."""

_Route = tuple[str, AllocationOption]
"""One way to claim a GPU: the name of a DeviceClass, and what a claim of that class gets."""


@dataclass(frozen=True)
class Quotas:
    totals: Mapping[str, int]
    """The number of GPUs by Kueue's name for them. A name whose GPUs all count under others has 0."""
    overlaps: Sequence[Sequence[str]]
    """For each kind of GPU that is advertised, the DeviceClasses through which it can be claimed."""


def gpu_quotas(snapshot: Snapshot) -> Quotas:
    """Count each GPU under the narrowest of its classes that Kueue knows."""
    config = snapshot.kueue_config
    if not config or config.problem:
        config = _RECOMMENDED_CONFIG
    resources = _extended_resources(snapshot)
    # Kueue admits no claim of an unmapped class, but charges its extended resource under that name.
    namings = [config.quota_names, resources]
    if not has_quota_per_vendor(config.quota_names):
        # The queues are then ready for the mapping that the condition advises.
        namings.append(_RECOMMENDED_CONFIG.quota_names)

    totals = Counter[str]()
    integrated = Counter[str]()
    overlaps = []
    for routes, count in _kinds_of_gpu(snapshot):
        overlaps.append(list(dict.fromkeys(class_name for class_name, _ in routes)))
        charged = _by_quota_name(routes, namings)
        if not charged:
            continue
        quota, first_option = charged[0]
        # Kueue charges 1 for a claim of any size, so a GPU counts by its largest option under that name.
        claims = min(option.claims for name, option in charged if name == quota)
        totals.update({name: 0 for name, _ in charged})
        if (INTEGRATED, True) in first_option.attributes:
            integrated[quota] += claims * count
        else:
            totals[quota] += claims * count
    # Under a name that has discrete GPUs, an integrated GPU would entitle a team to one more of those.
    totals.update({name: count for name, count in integrated.items() if not totals[name]})

    # Kueue charges a class's extended resource to the class, even where a device plugin will serve it.
    quota_of_resource = {
        resource: config.quota_names[class_name]
        for class_name, resource in resources.items()
        if class_name in config.quota_names and config.maps_extended_resources
    }
    for resource, count in snapshot.plugin_gpus.items():
        if count:
            totals[quota_of_resource.get(resource, resource)] += count
    return Quotas(dict(sorted(totals.items())), overlaps)


def shares(snapshot: Snapshot, gpus: Mapping[str, int], queues: int) -> list[dict[str, str]]:
    """Return each queue's quotas, as Kubernetes quantities by resource name."""
    quotas_by_queue: list[dict[str, str]] = [{} for _ in range(queues)]
    dealt = 0
    for name, total in gpus.items():
        # The remainders go round the queues, or the first queue would get one more of every resource.
        for position, quotas in enumerate(quotas_by_queue):
            quotas[name] = str(share(total, (position - dealt) % queues, queues))
        dealt += total
    # Kueue admits nothing that requests a resource which its queue does not cover, or has none of.
    millicores = int(sum(node.cpu for node in snapshot.gpu_nodes) * 1000)
    memory = int(sum(node.memory for node in snapshot.gpu_nodes))
    for name, total, unit in (("cpu", millicores, "m"), ("memory", memory, "")):
        if total:
            for position, quotas in enumerate(quotas_by_queue):
                quotas[name] = f"{max(share(total, position, queues), 1)}{unit}"
    return quotas_by_queue


def share(total: int, position: int, queues: int) -> int:
    """Return the share of the queue at that position. The first queues get the remainder."""
    each, remainder = divmod(total, queues)
    return each + 1 if position < remainder else each


def _extended_resources(snapshot: Snapshot) -> dict[str, str]:
    """Return the extended resource that each built-in class has in the cluster, which is what Kueue sees."""
    ours_have_one = snapshot.extended_resources and Mode.DRA in snapshot.modes
    resources = {}
    for device_class in snapshot.builtin_device_classes:
        ours = device_class.resource if ours_have_one else None
        resource = snapshot.foreign_classes.get(device_class.name, ours)
        if resource:
            resources[device_class.name] = resource
    return resources


def _by_quota_name(
    routes: Sequence[_Route], namings: Sequence[Mapping[str, str]]
) -> list[tuple[str, AllocationOption]]:
    """Replace class names with quota names, using the first naming that knows any of the classes."""
    for naming in namings:
        named = [(naming[class_name], option) for class_name, option in routes if class_name in naming]
        if named:
            return named
    return []


def _kinds_of_gpu(snapshot: Snapshot) -> Iterator[tuple[list[_Route], int]]:
    """Yield the routes to each kind of GPU, and its count. Whole GPUs and narrow classes come first."""
    classes = [*snapshot.generated_device_classes, *snapshot.builtin_device_classes]
    # Without this index, every class would be tried on every kind of device.
    ranks_by_token: dict[object, list[int]] = {None: []}
    for rank, device_class in enumerate(classes):
        for token in _membership_tokens(device_class):
            ranks_by_token.setdefault(token, []).append(rank)

    @cache
    def ranks_selecting(attributes: SelectorAttributes) -> list[int]:
        token = dict(attributes).get(CLASSES_ATTRIBUTE, "")
        candidates = (*ranks_by_token[None], *ranks_by_token.get(token, ()))
        return [rank for rank in candidates if classes[rank].selects(attributes)]

    for options, count in _count_hardware(snapshot).items():
        ranked = [(rank, option) for option in options for rank in ranks_selecting(option.attributes)]
        ranked.sort(key=lambda entry: (entry[1].is_alternative, entry[0]))
        yield [(classes[rank].name, option) for rank, option in ranked], count


def _membership_tokens(device_class: DeviceClass) -> Sequence[object]:
    """Return the membership tokens that a GPUClass's DeviceClass selects. Any other class has [None]."""
    for match in device_class.matches:
        if match.attribute == CLASSES_ATTRIBUTE:
            return match.values
    return [None]


def _count_hardware(snapshot: Snapshot) -> Counter[frozenset[AllocationOption]]:
    # The devices of one GPU may be in several slices, so they are counted by pool.
    pools: dict[tuple[str, str], list[SliceView]] = {}
    for item in snapshot.current_slices:
        pools.setdefault((item.driver, item.pool), []).append(item)
    hardware = Counter[frozenset[AllocationOption]]()
    # Nodes of one model share the very same device objects, so each model is counted only once.
    by_model: dict[frozenset[int], Counter[frozenset[AllocationOption]]] = {}
    for slices in pools.values():
        devices = [device for item in slices for device in item.untainted]
        is_tainted = snapshot.taint_test(slices[0])
        if is_tainted:
            hardware.update(count_options(devices, is_tainted))
            continue
        model = frozenset(map(id, devices))
        if model not in by_model:
            by_model[model] = count_options(devices, lambda _: False)
        hardware.update(by_model[model])
    return hardware

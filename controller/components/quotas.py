"""What there is to share among the queues, and each one's share."""

import math
from collections import Counter
from collections.abc import Mapping

from gpuyard.controller import device_classes
from gpuyard.controller.components import classes, gpu_classes
from gpuyard.controller.device_classes import TOKEN, DeviceClass
from gpuyard.controller.kueue_config import KueueConfig
from gpuyard.controller.snapshot import Snapshot


def gpu_totals(snapshot: Snapshot) -> dict[str, int]:
    """By Kueue's name for them. A device counts once under each name that a class of its own maps to.

    A queue has room for few names, so a further class has a quota only once Kueue knows it.
    """
    config, totals = snapshot.kueue_config or KueueConfig(), Counter(snapshot.plugin_gpus)
    usual = device_classes.usual(snapshot.spec.vendors)
    counted = [*usual, *(own for own in _further(snapshot) if own.name in config.quota_names)]
    devices, alternatives = snapshot.on_offer
    by_profile = Counter[tuple[str, object]]()
    by_token: dict[object, list[DeviceClass]] = {}  # Or each would be tried on every kind of device.
    for own in counted:
        for token in next((need.values for need in own.needs if need.attribute == TOKEN), [None]):
            by_token.setdefault(token, []).append(own)
    for traits in {*devices, *alternatives}:
        candidates = (*by_token[None], *by_token.get(dict(traits).get(TOKEN, ""), ()))
        for name in {config.quota_name(own.name) for own in candidates if own.has(traits)}:
            totals[name] += devices[traits]
            by_profile[name, dict(traits).get("profile")] += alternatives[traits]
    # Partitions that are made on demand overlap, so only the most numerous profile counts.
    totals.update({name: count for (name, _), count in sorted(by_profile.items(), key=lambda pair: pair[1])})
    # Kueue charges a class's extended resource to the class, even where a device plugin will serve it.
    for device_class in usual if snapshot.extended_resources else ():
        if device_class.name in config.quota_names:
            totals[config.quota_name(device_class.name)] += snapshot.plugin_gpus.get(
                device_class.resource or "", 0
            )
    return {name: total for name, total in sorted(totals.items()) if total}


def claimable(snapshot: Snapshot) -> list[DeviceClass]:
    """The classes that Kueue should know. Those for partitions and VFIO are left out while they are empty."""
    offered = [traits for counts in snapshot.on_offer for traits in counts]
    special = [own for own in classes.special(snapshot) if any(map(own.has, offered))]
    return [*device_classes.usual(snapshot.spec.vendors), *special, *gpu_classes.generated(snapshot)]


def _further(snapshot: Snapshot) -> list[DeviceClass]:
    return [*classes.special(snapshot), *gpu_classes.generated(snapshot)]


def host_totals(snapshot: Snapshot) -> dict[str, int]:
    """Kueue admits nothing that asks for a resource which its queue does not cover."""
    cpu = math.ceil(sum(node.cpu for node in snapshot.gpu_nodes))
    memory = math.ceil(sum(node.memory for node in snapshot.gpu_nodes))
    return {name: total for name, total in (("cpu", cpu), ("memory", memory)) if total}


def share(totals: Mapping[str, int], position: int, queues: int) -> dict[str, int]:
    return {name: total // queues + (position < total % queues) for name, total in totals.items()}

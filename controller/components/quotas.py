"""What there is to share among the queues, and each one's share."""

import math
from collections import Counter
from collections.abc import Mapping

from gpuyard.controller.components import classes
from gpuyard.controller.kueue_config import KueueConfig
from gpuyard.controller.snapshot import Snapshot


def gpu_totals(snapshot: Snapshot) -> dict[str, int]:
    """By Kueue's name for them. A GPU counts once under each name that a class of its own maps to."""
    config, totals = snapshot.kueue_config or KueueConfig(), Counter(snapshot.plugin_gpus)
    names = {c.name: config.quota_name(c.name) for c in classes.wanted(snapshot)}
    for item in snapshot.current_slices:
        for member_of, count in item.devices.items():
            totals.update(dict.fromkeys({names[name] for name in member_of & names.keys()}, count))
    # Kueue charges a class's extended resource to the class, even where a device plugin will serve it.
    for device_class in classes.wanted(snapshot) if snapshot.extended_resources else ():
        if device_class.name in config.quota_names:
            totals[names[device_class.name]] += snapshot.plugin_gpus.get(device_class.resource or "", 0)
    return {name: total for name, total in sorted(totals.items()) if total}


def host_totals(snapshot: Snapshot) -> dict[str, int]:
    """Kueue admits nothing that asks for a resource which its queue does not cover."""
    cpu = math.ceil(sum(node.cpu for node in snapshot.gpu_nodes))
    memory = math.ceil(sum(node.memory for node in snapshot.gpu_nodes))
    return {name: total for name, total in (("cpu", cpu), ("memory", memory)) if total}


def share(totals: Mapping[str, int], position: int, queues: int) -> dict[str, int]:
    return {name: total // queues + (position < total % queues) for name, total in totals.items()}

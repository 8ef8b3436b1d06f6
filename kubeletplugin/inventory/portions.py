"""How much of a card a pod has."""

from gpuyard.api.gpu import Gpu, Partition, Sharing
from gpuyard.api.partitions import names
from gpuyard.kubeletplugin.holds import Use
from gpuyard.kubeletplugin.state import NodeState


def claims_of(state: NodeState, use: Use) -> list[str]:
    """Their names."""
    listed = state.usage.containers if state.usage else ()
    return sorted({claim for own, _, claim in listed if own == use and claim})


def portion(state: NodeState, use: Use, gpu: Gpu, card: Gpu, sharing: Sharing | None) -> float | None:
    """`gpu` is the card, or one of its virtual functions. None while that cannot be told."""
    if state.layouts is None or not card.answers:
        return None
    parts, partition = card.partitioning, _partition(card, use.device)
    size, memory = 1.0, gpu.memory_mib
    if partition and parts and parts.total_slices:
        size = (partition.slices_used or partition.profile.slices) / parts.total_slices
        memory = partition.profile.memory_mib
    elif gpu.parent and parts and parts.functions:
        size = 1 / len(parts.functions)
    claims = {(use.pod.partition("/")[0], name) for name in claims_of(state, use)}
    held = [d for hold in state.claims if (hold.namespace, hold.name) in claims for d in hold.devices]
    if consumed := sum(device.portion or 0 for device in held if device.name == use.device):
        return round(size * consumed, 6)
    if claims and not held:  # It may be being prepared, or another driver's.
        return round(size, 6) if not sharing else None
    is_replica = sharing and (not claims or names.plain(use.device) != use.device)
    return round(size / ((sharing and is_replica and sharing.replicas(memory)) or 1), 6)


def _partition(card: Gpu, device: str) -> Partition | None:
    place, profiles = names.place(device), card.partitioning.profiles if card.partitioning else ()
    known = [p for p in card.partitions if (p.key == place.key if place else p.uuid and p.uuid in device)]
    unmade = [
        Partition(profile, place.first) for profile in profiles if place and profile.id == place.profile_id
    ]
    return next(iter(known + unmade), None)

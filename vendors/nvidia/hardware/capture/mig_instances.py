"""Infers a capture's MIG instances.

A capture gives their memory and engines, but no profile, start or UUID.
"""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.partitioning import PartitionProfile
from gpuyard.vendors.nvidia.hardware.capture.document import count_at, mib_at, text_at, word_at
from gpuyard.vendors.nvidia.profile.nvml_enums import profile_name
from gpuyard.vendors.nvidia.profile.readings import MigInstance

MAX_DEVICES = 8

_RESOURCES = {
    "multiprocessors": "multiprocessor_count",
    "copy-engines": "copy_engine_count",
    "decoders": "decoder_count",
    "encoders": "encoder_count",
    "jpeg-engines": "jpg_count",
    "ofa-engines": "ofa_count",
}
# A profile's ID, by its compute slices, its memory slices, and whether it has the media engines.
_OF_EIGHT_SLICES = {
    (1, 1, False): 19,
    (1, 1, True): 20,
    (1, 2, False): 15,
    (2, 2, False): 14,
    (3, 4, False): 9,
    (4, 4, False): 5,
    (7, 8, False): 0,
}
_OF_FOUR_SLICES = {(1, 1, False): 14, (1, 1, True): 21, (2, 2, False): 5, (2, 2, True): 6, (4, 4, False): 0}
_HAS_FOUR_SLICES = re.compile(r"\bA30\b|RTX PRO", re.IGNORECASE)
# Two profiles have each of these memory sizes. The smaller one has one of these counts of multiprocessors.
_SMALLER_PROFILE = {2: (14, 16, 26, 30), 4: (42, 46, 60, 70)}
_MEDIA_PROFILE_INDEX = 7


def instances(
    gpu: Element, gpu_mib: int | None
) -> tuple[tuple[PartitionProfile, ...], tuple[MigInstance, ...]]:
    """Return the profiles in use, and the instances in an arrangement that the GPU allows."""
    devices = gpu.findall("mig_devices/mig_device")
    if len(devices) > MAX_DEVICES:
        raise GpuyardError(f"a GPU has {len(devices)} MIG devices; the limit is {MAX_DEVICES}")
    groups: dict[int, list[Element]] = {}
    for position, device in enumerate(devices, 1):
        instance_id = count_at(device, "gpu_instance_id")
        groups.setdefault(position if instance_id is None else instance_id, []).append(device)
    profiles = {instance_id: _profile(gpu, group, gpu_mib) for instance_id, group in groups.items()}
    found: list[MigInstance] = []
    start = 0
    # Each size divides the larger ones, so placing the largest first leaves no gap. A 4g goes before a 3g of
    # the same size, because only the 3g can have the upper half.
    for instance_id, profile in sorted(profiles.items(), key=lambda item: (-item[1].size, -item[1].slices)):
        group = groups[instance_id]
        shares = [_resource(device, "multiprocessors") or 1 for device in group]
        for position, (device, share) in enumerate(zip(group, shares, strict=True)):
            compute_id = count_at(device, "compute_instance_id")
            slices = max(profile.slices * share // sum(shares), 1)
            compute_id = position if compute_id is None else compute_id
            found.append(MigInstance(profile.id, start, instance_id, compute_id, None, slices))
        start += profile.size
    return tuple({profile.id: profile for profile in profiles.values()}.values()), tuple(found)


def _profile(gpu: Element, devices: Sequence[Element], gpu_mib: int | None) -> PartitionProfile:
    name = text_at(gpu, "product_name") or ""
    total = 4 if _HAS_FOUR_SLICES.search(name) else 8
    resources = {key: _resource(devices[0], key) for key in _RESOURCES}
    resources["multiprocessors"] = sum(_resource(device, "multiprocessors") for device in devices)
    mib = mib_at(devices[0], "fb_memory_usage/total") or 0
    # A container that was given an instance may not see the size of the GPU.
    if not gpu_mib and (in_name := re.search(r"\b([1-9][0-9]{1,2}) ?GB", name)):
        gpu_mib = int(in_name[1]) * 1024
    share = mib * total / gpu_mib if mib and gpu_mib else resources["copy-engines"]
    size = next((size for size in (1, 2, 4) if share <= size), total)
    slices = size if total == 4 or size == 1 else _compute_slices(gpu, size, resources)
    ids = _OF_FOUR_SLICES if total == 4 else _OF_EIGHT_SLICES
    media = bool(resources["ofa-engines"]) and (slices, size, True) in ids
    gpu_mib = gpu_mib or mib * total // size or 1
    # A GPU has seven compute slices, and a 4g on a GPU with eight memory slices fits only at the start.
    placements = 1 if (slices, total) == (4, 8) else 7 // slices
    starts = tuple(range(0, total, size))[:placements]
    title = profile_name(_MEDIA_PROFILE_INDEX if media else 0, slices, mib, gpu_mib)
    most = 1 if media else len(starts)
    return PartitionProfile(title, ids[slices, size, media], mib, slices, most, resources, starts, size)


def _compute_slices(gpu: Element, size: int, resources: dict[str, int]) -> int:
    """Return the compute slices of an instance that has `size` of a GPU's eight memory slices."""
    if size == 8:
        return 7
    # Before Blackwell, an instance has a copy engine for each compute slice.
    if resources["copy-engines"] in (size - 1, size) and word_at(gpu, "product_architecture") != "blackwell":
        return resources["copy-engines"]
    return size - 1 if resources["multiprocessors"] in _SMALLER_PROFILE[size] else size


def _resource(device: Element, name: str) -> int:
    return count_at(device, f"device_attributes/shared/{_RESOURCES[name]}") or 0

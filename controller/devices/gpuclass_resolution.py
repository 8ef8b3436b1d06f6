"""Works out which DeviceClasses a GPUClass needs for the GPUs that are in it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuyard.allocator.device_classes import (
    CLASSES_ATTRIBUTE,
    SHARED_ATTRIBUTE,
    TYPE_ATTRIBUTE,
    AttributeMatch,
    DeviceClass,
)
from gpuyard.api.gpuclass.crd import MAX_DEVICE_CLASSES
from gpuyard.api.gpuclass.names import CLASS_DOMAIN, MPS, TIME_SLICING
from gpuyard.domain.device_config import DeviceKind
from gpuyard.domain.gpuclass_membership import GpuClass, membership_token
from gpuyard.vendors.registry import vendor_profiles

MAX_TOKENS = 800
"""The number of membership tokens that fit into the 10 KiB of a CEL selector."""

_VIRTUAL_FUNCTION = "vf"
# Profile names come from the nodes and go into object names and CEL, so only well-formed ones are used.
_PROFILE_PATTERNS = [profile.upstream.partition_profile_pattern for profile in vendor_profiles().values()]
_VALID_PROFILE = re.compile("|".join(filter(None, _PROFILE_PATTERNS)))


@dataclass(frozen=True)
class MemberKind:
    """Stands for all the GPUs that no GPUClass can tell apart."""

    classes: frozenset[str]
    """The names of the GPUClasses that these GPUs are in."""
    vendor: str | None
    profiles: tuple[str, ...]
    modes: frozenset[str]
    """The sharing modes that these GPUs support."""


@dataclass(frozen=True)
class ResolvedGpuClass:
    gpu_class: GpuClass
    count: int
    """The number of GPUs in the class."""
    device_classes: Sequence[DeviceClass]
    problem: str | None = None
    """Which limit the class exceeds. It then has no `device_classes`."""

    @property
    def name(self) -> str:
        return self.gpu_class.name


class _Variant(NamedTuple):
    """One way to claim a class's GPUs. The default is a whole GPU that is not shared."""

    profile: str = ""
    sharing_mode: str = ""
    vendor: str = ""
    """It is set only if the sharing mode needs that vendor's opaque config."""


def resolve(gpu_class: GpuClass, fleet: Mapping[MemberKind, int]) -> ResolvedGpuClass:
    """`fleet` has the number of GPUs of each kind in the cluster."""
    members = {kind: count for kind, count in fleet.items() if gpu_class.name in kind.classes}
    count = sum(members.values())
    tokens = sorted({membership_token(kind.classes) for kind in members})
    if len(tokens) > MAX_TOKENS:
        problem = (
            f"the class's GPUs are in {len(tokens)} sets of GPUClasses, and the limit is {MAX_TOKENS}; "
            "have fewer GPUClasses overlap"
        )
        return ResolvedGpuClass(gpu_class, count, (), problem)
    # The whole-GPU variant exists even with no GPU, so that claims for it wait and are not rejected.
    variants = {_Variant()}
    for kind in members:
        variants.update(_variants(gpu_class, kind))
    if len(variants) > MAX_DEVICE_CLASSES:
        problem = (
            f"the class would need {len(variants)} DeviceClasses, and the limit is {MAX_DEVICE_CLASSES}; "
            "narrow its partitionFilter or sharingFilter"
        )
        return ResolvedGpuClass(gpu_class, count, (), problem)
    in_class = AttributeMatch(CLASSES_ATTRIBUTE, tokens or ["none"])
    generated = [_device_class(gpu_class.name, in_class, variant) for variant in sorted(variants)]
    by_name = {device_class.name: device_class for device_class in generated}
    return ResolvedGpuClass(gpu_class, count, list(by_name.values()))


def _variants(gpu_class: GpuClass, kind: MemberKind) -> Iterator[_Variant]:
    profiles = [
        profile
        for profile in kind.profiles
        if _VALID_PROFILE.fullmatch(profile) and gpu_class.permits("partitionFilter", profile)
    ]
    modes = {mode for mode in kind.modes if gpu_class.permits("sharingFilter", mode)}
    for profile in ("", *profiles):
        yield _Variant(profile)
        if TIME_SLICING in modes:
            yield _Variant(profile, TIME_SLICING)
        if MPS in modes and kind.vendor and vendor_profiles()[kind.vendor].upstream.mps_configs:
            yield _Variant(profile, MPS, kind.vendor)


def _device_class(class_name: str, in_class: AttributeMatch, variant: _Variant) -> DeviceClass:
    device_type = {"": "gpu", _VIRTUAL_FUNCTION: _VIRTUAL_FUNCTION}.get(variant.profile, "partition")
    matches = [
        in_class,
        AttributeMatch(TYPE_ATTRIBUTE, [device_type]),
        AttributeMatch(SHARED_ATTRIBUTE, [variant.sharing_mode == TIME_SLICING]),
    ]
    if device_type == "partition":
        matches.append(AttributeMatch("profile", [variant.profile]))
    driver = config = None
    if variant.vendor:
        vendor = vendor_profiles()[variant.vendor]
        driver = vendor.driver
        config = vendor.upstream.mps_configs[DeviceKind.PARTITION if variant.profile else DeviceKind.WHOLE]
    name = ".".join(filter(None, (class_name, variant.profile.replace("+", "."), variant.sharing_mode)))
    return DeviceClass(f"{name}.{CLASS_DOMAIN}", driver, matches, f"{CLASS_DOMAIN}/{name}", config)

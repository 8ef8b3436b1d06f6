"""The DeviceClasses that one GPUClass needs, as data."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.gpuclass.crd import MAX_DEVICE_CLASSES
from gpuyard.api.gpuclass.names import CLASS_DOMAIN, MPS, TIME_SLICING
from gpuyard.api.names import DOMAIN
from gpuyard.controller.devices.device_classes import CLASSES_ATTRIBUTE, AttributeMatch, DeviceClass
from gpuyard.domain import gpuclass_membership
from gpuyard.domain.device_config import DeviceKind
from gpuyard.domain.gpuclass_membership import GpuClass
from gpuyard.vendors.registry import vendor_profiles

MAX_TOKENS = 800
"""As many as fit the 10 KiB of a selector."""

_FUNCTION = "vf"
# They come from the nodes, and go into names and CEL.
_PROFILE = re.compile(r"vf|[0-9]{1,2}g\.[0-9]{1,4}gb([+-][a-z]{1,3}(\.[a-z]{1,3})?)?")


@dataclass(frozen=True)
class MemberKind:
    """GPUs that are alike to every class."""

    classes: frozenset[str]
    vendor: str | None
    profiles: tuple[str, ...]
    modes: frozenset[str]


@dataclass(frozen=True)
class ResolvedGpuClass:
    gpu_class: GpuClass
    count: int
    device_classes: Sequence[DeviceClass]
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.gpu_class.name


def resolve(gpu_class: GpuClass, fleet: Mapping[MemberKind, int]) -> ResolvedGpuClass:
    own = {member: count for member, count in fleet.items() if gpu_class.name in member.classes}
    tokens, count = (
        sorted({gpuclass_membership.membership_token(member.classes) for member in own}),
        sum(own.values()),
    )
    if len(tokens) > MAX_TOKENS:
        problem = f"its GPUs are in {len(tokens)} sets of classes, and the limit is {MAX_TOKENS}"
        return ResolvedGpuClass(gpu_class, count, (), problem)
    # With no GPU yet, claims for it should wait and not be refused.
    inside = AttributeMatch(CLASSES_ATTRIBUTE, tokens or ["none"])
    variants = {variant for member in own for variant in _variants(gpu_class, member)} | {("", "", "")}
    if len(variants) > MAX_DEVICE_CLASSES:
        problem = (
            f"it would need {len(variants)} DeviceClasses, and {MAX_DEVICE_CLASSES} is the limit; filter them"
        )
        return ResolvedGpuClass(gpu_class, count, (), problem)
    made = [_device_class(gpu_class.name, inside, *variant) for variant in sorted(variants)]
    return ResolvedGpuClass(gpu_class, count, list({one.name: one for one in made}.values()))


def _variants(gpu_class: GpuClass, member: MemberKind) -> Iterator[tuple[str, str, str]]:
    """Profile, mode, and the vendor if the mode needs its config."""
    profiles = [
        p for p in member.profiles if _PROFILE.fullmatch(p) and gpu_class.permits("partitionFilter", p)
    ]
    modes = {mode for mode in member.modes if gpu_class.permits("sharingFilter", mode)}
    for profile in ("", *profiles):
        yield profile, "", ""
        if TIME_SLICING in modes:
            yield profile, TIME_SLICING, ""
        if MPS in modes and member.vendor and vendor_profiles()[member.vendor].upstream.mps_configs:
            yield profile, MPS, member.vendor


def _device_class(name: str, inside: AttributeMatch, profile: str, mode: str, vendor: str) -> DeviceClass:
    type_ = "gpu" if not profile else _FUNCTION if profile == _FUNCTION else "partition"
    needs = [
        inside,
        AttributeMatch(f"{DOMAIN}/type", [type_]),
        AttributeMatch(f"{DOMAIN}/shared", [mode == TIME_SLICING]),
    ]
    needs += [AttributeMatch("profile", [profile])] if type_ == "partition" else []
    name, dialect = (
        ".".join(filter(None, (name, profile.replace("+", "."), mode))),
        vendor_profiles().get(vendor),
    )
    config = (
        dialect.upstream.mps_configs[DeviceKind.PARTITION if profile else DeviceKind.WHOLE]
        if dialect
        else None
    )
    driver = dialect.driver if dialect else None
    return DeviceClass(f"{name}.{CLASS_DOMAIN}", driver, needs, f"{CLASS_DOMAIN}/{name}", config)

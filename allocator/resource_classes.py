"""The DeviceClasses through which DRA serves a device plugin's resources, such as `nvidia.com/mig-1g.10gb`.

Only one class can stand for a resource. Given two, Kubernetes 1.34 picks either at random. Later releases
pick the newer one, but forget the resource when the other is deleted.

`nvidia.com/gpu` stays with `gpu.nvidia.com` for as long as both mean the same devices, because Kueue and
ResourceQuotas count the resource together with the claims of its class.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuyard.allocator.device_classes import AttributeMatch, DeviceClass, SelectorAttributes
from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.api.names import DOMAIN, EXTENDED_RESOURCE_ATTRIBUTE
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_profiles

MAX_RESOURCE_CLASSES = 256
NOT_SERVED = "DRA does not reach the right devices for "
"""Starts each sentence about an obstacle in the policy's status, where `kubectl gpu doctor` finds it."""

# Resource names come from the nodes and go into object names and CEL, so only well-formed ones are used.
_WORD = "[a-z0-9]+(-[a-z0-9]+)*"
_VALID_NAME = re.compile(rf"{_WORD}(\.{_WORD})*")
_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class ResourceClasses:
    classes: Sequence[DeviceClass]
    obstacles: Mapping[str, str]
    """For each resource that needs a class and gets none, why that is and, after a semicolon, what to do."""

    def added_to(self, others: Iterable[DeviceClass]) -> list[DeviceClass]:
        """Return all the classes. Those that give a resource up come first, so they are written first."""
        taken = {each.resource for each in self.classes}
        kept = [
            replace(each, gave_up_resource=True, resource=None) if each.resource in taken else each
            for each in others
        ]
        return [*kept, *self.classes]


def needed_resources(devices: Iterable[SelectorAttributes]) -> set[str]:
    """Return the resources that need a class of their own to reach the right ones of these devices."""
    whole_gpus = {profile.driver: profile.upstream for profile in vendor_profiles().values()}
    needed = set()
    for attributes in map(dict, devices):
        resource = attributes.get(EXTENDED_RESOURCE_ATTRIBUTE)
        upstream = whole_gpus.get(str(attributes[""]))
        if upstream and isinstance(resource, str):
            needed.add(resource)
            if attributes.get("type") == upstream.class_device_type:  # The usual name must now leave it out.
                needed.add(upstream.class_resource)
    return needed


def resource_classes(
    needed: Collection[str],
    ours: Collection[str] = (),
    foreign: Mapping[str, str | None] | None = None,
    kueue: KueueConfig | None = None,
) -> ResourceClasses:
    """Return the classes for the `needed` resources, on a cluster that has DRA extended resources.

    `ours` has the names of the DeviceClasses that gpuyard has made, and `foreign` has the extended resource
    of each other class, by its name.
    """
    holders = {resource: name for name, resource in sorted((foreign or {}).items()) if resource}
    # A class outlasts its last device, so that a node's maintenance does not change what Kueue charges.
    existing = set(filter(None, map(_resource_of_class, ours)))
    classes: list[DeviceClass] = []
    obstacles = {}
    for resource in (*sorted(existing), *sorted(set(needed) - existing)):
        profile = _profile_of(resource)
        if not profile:
            continue
        wanted = _resource_class(profile, resource)
        if holder := holders.get(resource):
            obstacle = _held_by_another(holder)
        elif resource in existing:
            obstacle = None
        elif len(classes) >= MAX_RESOURCE_CLASSES:
            obstacle = (
                f"gpuyard makes classes for {MAX_RESOURCE_CLASSES} resources at most; delete unused ones"
            )
        else:
            obstacle = _would_escape_kueue(profile, wanted, kueue)
        if not obstacle:
            classes.append(wanted)
        elif resource in needed:
            obstacles[resource] = obstacle
    return ResourceClasses(classes, obstacles)


def class_name(vendor: str, resource: str) -> str:
    """`nvidia.com/gpu.shared` has the class `gpu.shared.nvidia.gpuyard.dev`."""
    return f"{resource.partition('/')[2]}.{vendor}.{DOMAIN}"


def _resource_of_class(name: str) -> str | None:
    for vendor, profile in vendor_profiles().items():
        if name.endswith(suffix := f".{vendor}.{DOMAIN}"):
            return f"{profile.upstream.class_resource.partition('/')[0]}/{name.removesuffix(suffix)}"
    return None


def _profile_of(resource: str) -> VendorProfile | None:
    domain, _, name = resource.partition("/")
    if len(name) > _MAX_NAME_LENGTH or not _VALID_NAME.fullmatch(name):
        return None
    for profile in vendor_profiles().values():
        if profile.upstream.class_resource.startswith(f"{domain}/") and profile.upstream.is_gpu_resource(
            resource
        ):
            return profile
    return None


def _resource_class(profile: VendorProfile, resource: str) -> DeviceClass:
    upstream = profile.upstream
    whole_gpu = None
    if resource == upstream.class_resource:
        whole_gpu = AttributeMatch("type", [upstream.class_device_type or "gpu"])
    match = AttributeMatch(EXTENDED_RESOURCE_ATTRIBUTE, [resource], if_absent=whole_gpu)
    return DeviceClass(class_name(profile.vendor, resource), profile.driver, [match], resource)


def _held_by_another(holder: str) -> str:
    patch = '{"spec": {"extendedResourceName": null}}'
    return (
        f"the DeviceClass {holder} stands for it, and gpuyard did not make that class; "
        f"run: kubectl patch deviceclass {holder} --type merge -p '{patch}'"
    )


def _would_escape_kueue(profile: VendorProfile, wanted: DeviceClass, kueue: KueueConfig | None) -> str | None:
    """Kueue charges an unmapped class's resource under a name that no queue covers, and so admits nothing."""
    if not (kueue and kueue.maps_extended_resources and wanted.resource == profile.upstream.class_resource):
        return None
    if profile.driver not in kueue.quota_names or wanted.name in kueue.quota_names:
        return None
    return (
        f"Kueue would stop admitting it if it moved to the DeviceClass {wanted.name}; "
        f"add that class beside {profile.driver} in Kueue's deviceClassMappings, and restart Kueue"
    )

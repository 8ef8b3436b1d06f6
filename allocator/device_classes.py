"""Models a DeviceClass, both as a CEL selector for the scheduler and as a test that the controller runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN, EXTENDED_RESOURCE_ATTRIBUTE, INTEGRATED
from gpuyard.kube import kinds
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_profiles

Value = str | bool
SelectorAttributes = frozenset[tuple[str, Value]]
"""The attributes of a device that any of our classes tests, and the device's driver under the empty name."""

NEUTRAL_CLASS = f"gpu.{DOMAIN}"
"""The DeviceClass for a whole GPU of any vendor."""
CLASSES_ATTRIBUTE = f"{DOMAIN}/classes"
TYPE_ATTRIBUTE = f"{DOMAIN}/type"
SHARED_ATTRIBUTE = f"{DOMAIN}/shared"

_TESTED = (
    "type",
    "profile",
    "driver",
    TYPE_ATTRIBUTE,
    SHARED_ATTRIBUTE,
    INTEGRATED,
    CLASSES_ATTRIBUTE,
    EXTENDED_RESOURCE_ATTRIBUTE,
)


def selector_attributes(driver: str, attributes: Json) -> SelectorAttributes:
    """Reduce the attributes of a device in a ResourceSlice to those that our classes test."""
    by_name = {name.removeprefix(f"{driver}/"): value for name, value in attributes.items()}
    tested = [
        (name, by_name[name].get("string", by_name[name].get("bool"))) for name in _TESTED if name in by_name
    ]
    return frozenset([("", driver), *tested])


@dataclass(frozen=True)
class AttributeMatch:
    """Requires that an attribute has one of some values or, if `negated`, that it has none of them."""

    attribute: str
    """A name without a domain is in the domain of the device's driver."""
    values: Sequence[Value]
    """Strings are put into CEL unescaped, so they must be our own or have been validated."""
    negated: bool = False
    if_absent: "AttributeMatch | None" = None
    """The test for a device that does not have the attribute."""

    def holds(self, attributes: Mapping[str, Value]) -> bool:
        if self.if_absent and self.attribute not in attributes:
            return self.if_absent.holds(attributes) != self.negated
        return (attributes.get(self.attribute) in self.values) != self.negated

    def cel(self, driver: str | None) -> str:
        domain, _, name = self.attribute.rpartition("/")
        domain_key = f"'{domain or driver}'" if domain or driver else "device.driver"
        attribute = f"device.attributes[{domain_key}].{name}"
        values = [str(value).lower() if isinstance(value, bool) else f"'{value}'" for value in self.values]
        comparison = f"== {values[0]}" if len(values) == 1 else f"in [{','.join(values)}]"
        # A missing attribute would abort the selector, and the vendors' own slices share our driver names.
        expression = f"has({attribute}) && {attribute} {comparison}"
        if self.if_absent:
            expression = f"(has({attribute}) ? {attribute} {comparison} : ({self.if_absent.cel(driver)}))"
        return f"!({expression})" if self.negated else expression


@dataclass(frozen=True)
class DeviceClass:
    name: str
    driver: str | None
    """None selects the devices of any driver."""
    matches: Sequence[AttributeMatch]
    resource: str | None = None
    """The extended resource that stands for the class."""
    config: Mapping[str, object] | None = None
    """Opaque parameters for the driver."""
    gave_up_resource: bool = False
    """Whether another class has taken its extended resource, which has to be removed from the stored one."""

    @property
    def selector(self) -> str:
        terms = [f"device.driver == '{self.driver}'"] if self.driver else []
        terms += [match.cel(self.driver) for match in self.matches]
        return " && ".join(terms)

    def selects(self, device: SelectorAttributes) -> bool:
        attributes = dict(device)
        if self.driver not in (None, attributes[""]):
            return False
        return all(match.holds(attributes) for match in self.matches)


def manifest(device_class: DeviceClass, labels: dict[str, str] | None = None, *, extended: bool) -> Json:
    """`extended` says whether the API server keeps the field `extendedResourceName`."""
    spec: Json = {"selectors": [{"cel": {"expression": device_class.selector}}]}
    if extended and (device_class.resource or device_class.gave_up_resource):
        spec["extendedResourceName"] = device_class.resource
    if device_class.config:
        spec["config"] = [{"opaque": {"driver": device_class.driver, "parameters": device_class.config}}]
    return kinds.DEVICE_CLASS.manifest(device_class.name, None, spec, labels)


def whole_gpu_classes(vendors: Collection[str]) -> list[DeviceClass]:
    """Return the class that is named after each vendor's driver, and the vendor-neutral class."""
    classes = []
    for profile in _profiles(vendors):
        if profile.upstream.class_device_type:
            match = AttributeMatch("type", [profile.upstream.class_device_type])
        else:
            match = AttributeMatch(TYPE_ATTRIBUTE, ["vfio"], negated=True)
        classes.append(DeviceClass(profile.driver, profile.driver, [match], profile.upstream.class_resource))
    # The scheduler tries pools in a fixed order, so an integrated GPU could win over an idle discrete one.
    not_integrated = AttributeMatch(INTEGRATED, [True], negated=True)
    neutral = DeviceClass(NEUTRAL_CLASS, None, [AttributeMatch(TYPE_ATTRIBUTE, ["gpu"]), not_integrated])
    return [*classes, neutral]


def partition_and_vfio_classes(vendors: Collection[str], *, rebinding: bool) -> list[DeviceClass]:
    """Return the vendors' classes for partitions and passthrough. `rebinding` is `dra.manageBinding`."""
    return [
        device_class
        for profile in _profiles(vendors)
        for device_class in _partition_and_vfio_classes(profile, rebinding)
    ]


def _profiles(vendors: Collection[str]) -> list[VendorProfile]:
    return [profile for vendor, profile in vendor_profiles().items() if vendor in vendors]


def _partition_and_vfio_classes(profile: VendorProfile, rebinding: bool) -> Iterator[DeviceClass]:
    upstream = profile.upstream
    if upstream.partition_class:
        name, device_type = upstream.partition_class
        yield DeviceClass(name, profile.driver, [AttributeMatch("type", [device_type])])
    if upstream.vfio_class:
        if upstream.vfio_device_type:
            match = AttributeMatch("type", [upstream.vfio_device_type])
        elif rebinding:
            match = AttributeMatch(SHARED_ATTRIBUTE, [True], negated=True)
        else:
            match = AttributeMatch("driver", upstream.vfio_drivers)
        yield DeviceClass(upstream.vfio_class, profile.driver, [match])

"""The DeviceClasses: each as the scheduler's CEL, and as a test that we can run ourselves."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.api.json_types import Json
from gpuyard.api.names import DOMAIN, INTEGRATED
from gpuyard.vendors.profile import VendorProfile
from gpuyard.vendors.registry import vendor_profiles

Value = str | bool
SelectorAttributes = frozenset[tuple[str, Value]]
"""A device's driver, under the empty name, and those of its attributes that any class looks at."""

CLASSES_ATTRIBUTE = f"{DOMAIN}/classes"

_LOOKED_AT = (
    "type",
    "profile",
    "driver",
    f"{DOMAIN}/type",
    f"{DOMAIN}/shared",
    INTEGRATED,
    CLASSES_ATTRIBUTE,
)


def selector_attributes(driver: str, attributes: Json) -> SelectorAttributes:
    named = {name.removeprefix(f"{driver}/"): value for name, value in attributes.items()}
    found = (
        (name, named[name].get("string", named[name].get("bool"))) for name in _LOOKED_AT if name in named
    )
    return frozenset({("", driver), *found})


@dataclass(frozen=True)
class AttributeMatch:
    attribute: str
    """With no domain, it is in the driver's."""
    values: Sequence[Value]
    """The words are our own, or have been checked: they are not escaped."""
    negated: bool = False

    def cel(self, driver: str | None) -> str:
        domain, _, name = self.attribute.rpartition("/")
        where = f"'{domain or driver}'" if domain or driver else "device.driver"
        values = [str(value).lower() if isinstance(value, bool) else f"'{value}'" for value in self.values]
        test = f"== {values[0]}" if len(values) == 1 else f"in [{','.join(values)}]"
        # A missing attribute would abort the selector, and the vendors' own slices share our driver names.
        text = f"has(device.attributes[{where}].{name}) && device.attributes[{where}].{name} {test}"
        return f"!({text})" if self.negated else text


@dataclass(frozen=True)
class DeviceClass:
    name: str
    driver: str | None
    """None for any."""
    matches: Sequence[AttributeMatch]
    resource: str | None = None
    config: Mapping[str, object] | None = None
    """Opaque parameters for the driver."""

    @property
    def selector(self) -> str:
        by_driver = [f"device.driver == '{self.driver}'"] if self.driver else []
        return " && ".join([*by_driver, *(need.cel(self.driver) for need in self.matches)])

    def selects(self, device: SelectorAttributes) -> bool:
        facts = dict(device)
        met = ((facts.get(need.attribute) in need.values) != need.negated for need in self.matches)
        return self.driver in (None, facts[""]) and all(met)


def whole_gpu_classes(vendors: Collection[str]) -> list[DeviceClass]:
    """Those for GPUs as they come."""
    not_passed = AttributeMatch(f"{DOMAIN}/type", ["vfio"], negated=True)
    # The scheduler tries Intel's pools before NVIDIA's, so an integrated GPU would win over an idle card.
    not_integrated = AttributeMatch(INTEGRATED, [True], negated=True)
    return [
        *(
            DeviceClass(
                d.driver,
                d.driver,
                [
                    AttributeMatch("type", [d.upstream.class_device_type])
                    if d.upstream.class_device_type
                    else not_passed
                ],
                d.upstream.class_resource,
            )
            for vendor, d in vendor_profiles().items()
            if vendor in vendors
        ),
        DeviceClass(f"gpu.{DOMAIN}", None, [AttributeMatch(f"{DOMAIN}/type", ["gpu"]), not_integrated]),
    ]


def partition_and_vfio_classes(vendors: Collection[str], *, rebinding: bool) -> list[DeviceClass]:
    """The vendors' own for partitions and passthrough."""
    return [
        own for vendor, d in vendor_profiles().items() if vendor in vendors for own in _special(d, rebinding)
    ]


def _special(dialect: VendorProfile, rebinding: bool) -> Iterator[DeviceClass]:
    stack = dialect.upstream
    if stack.partition_class:
        yield DeviceClass(
            stack.partition_class[0], dialect.driver, [AttributeMatch("type", stack.partition_class[1:])]
        )
    if stack.vfio_class:
        unshared = AttributeMatch(f"{DOMAIN}/shared", [True], negated=True)
        need = unshared if rebinding else AttributeMatch("driver", ["vfio-pci", "xe-vfio-pci"])
        yield DeviceClass(
            stack.vfio_class,
            dialect.driver,
            [AttributeMatch("type", [stack.vfio_device_type]) if stack.vfio_device_type else need],
        )

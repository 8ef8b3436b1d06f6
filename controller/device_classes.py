"""The DeviceClasses: each as the scheduler's CEL, and as a test that we can run ourselves."""

from dataclasses import dataclass

from gpuyard.api.attributes import DOMAIN
from gpuyard.kube.client import Json
from gpuyard.vendors.registry import dialects


@dataclass(frozen=True)
class DeviceClass:
    name: str
    vendor: str | None
    """None for any."""
    driver: str | None
    domain: str
    type: str | None
    """What the attribute `type` in `domain` must be."""
    resource: str | None

    @property
    def selector(self) -> str:
        # A missing attribute would abort the selector, and the vendors' own slices share our driver names.
        attribute = f"device.attributes['{self.domain}'].type"
        by_driver = [f"device.driver == '{self.driver}'"] if self.driver else []
        by_type = [f"has({attribute})", f"{attribute} == '{self.type}'"] if self.type else []
        return " && ".join(by_driver + by_type)

    def has(self, driver: str, attributes: Json) -> bool:
        names = [f"{self.domain}/type", *(["type"] if driver == self.domain else [])]
        typed = not self.type or any(attributes.get(name) == {"string": self.type} for name in names)
        return self.driver in (None, driver) and typed


ALL = (
    *(
        DeviceClass(d.driver, d.vendor, d.driver, d.driver, d.stack.class_type, d.stack.class_resource)
        for d in dialects().values()
    ),
    DeviceClass(f"gpu.{DOMAIN}", None, None, DOMAIN, "gpu", None),
)


def containing(driver: str, attributes: Json) -> frozenset[str]:
    return frozenset(device_class.name for device_class in ALL if device_class.has(driver, attributes))

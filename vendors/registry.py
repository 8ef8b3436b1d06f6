"""The vendors that we know.

Each has the modules `dialect`, `daemon`, `hardware.adapter`, `hardware.checks` and `hardware.inspector`.
"""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from gpuyard.domain.validation_stages import Check
from gpuyard.vendors.backend import EventReporter, HardwareBackend
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.profile import VendorProfile

if TYPE_CHECKING:  # They would cost the agent pydantic.
    from gpuyard.api.clusterpolicy.spec import PolicySpec
    from gpuyard.vendors.exporter import VendorExporter

VENDORS = ("nvidia", "intel")


def vendor_profiles() -> dict[str, VendorProfile]:
    return {name: import_module(f"gpuyard.vendors.{name}.profile.vendor_profile").PROFILE for name in VENDORS}


def hardware_backend(vendor: str, host: Host, report: EventReporter | None = None) -> HardwareBackend:
    made: HardwareBackend = import_module(f"gpuyard.vendors.{vendor}.hardware.backend").BACKEND(host, report)
    return made


def validation_checks(
    vendor: str, dev: Path, count: int, linked: Sequence[Sequence[str]]
) -> Mapping[str, Check]:
    """For a container that should have `count` of the vendor's devices under `dev`."""
    found: Mapping[str, Check] = import_module(f"gpuyard.vendors.{vendor}.hardware.checks").checks(
        dev, count, linked
    )
    return found


def vendor_exporters(spec: "PolicySpec", kubelet_root: str) -> dict[str, "VendorExporter"]:
    return {
        name: import_module(f"gpuyard.vendors.{name}.profile.exporter").daemon(spec, kubelet_root)
        for name in spec.daemons
    }

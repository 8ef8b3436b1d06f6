"""The only way from the rest of gpuyard to a vendor's package.

A vendor is a folder beside this file, whose name is listed in `api/vendors.py`. The folder has these modules:

    profile/vendor_profile.py   `PROFILE`, a `VendorProfile`
    hardware/backend.py         `BACKEND`, a subclass of `HardwareBackend`
    hardware/checks.py          optional: `checks`, the stages that a validation pod runs
    hardware/inspector.py       optional: `INSPECTOR`, a subclass of `Inspector` for `gpuyard selftest`
    profile/policy.py           optional: a `VendorPolicy`, if the ClusterPolicy has a section for the vendor
    profile/exporter.py         optional: `exporter`, if the ClusterPolicy can deploy the vendor's exporter
    profile/importer.py         optional: `IMPORTER`, which converts the settings of the vendor's own operator
    maintenance/                optional: `PROVIDER`, a `MaintenanceProvider` for drivers, firmware and resets

Each module is imported only when it is asked for. The controller and `kubectl gpu` therefore never load a
vendor's hardware code, and the agent never loads the policy's pydantic models.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, get_args

from gpuyard.api.vendors import Vendor
from gpuyard.domain.validation_stages import INJECTION_STAGE, Check, StageSkipped
from gpuyard.vendors.profile import VendorProfile

if TYPE_CHECKING:
    from gpuyard.api.clusterpolicy.spec import PolicySpec
    from gpuyard.vendors.backend import EventReporter, HardwareBackend
    from gpuyard.vendors.exporter import VendorExporter
    from gpuyard.vendors.hardware.host import Host
    from gpuyard.vendors.importing.conversion import Importer
    from gpuyard.vendors.maintenance import MaintenanceProvider
    from gpuyard.vendors.policy import VendorPolicy, VendorSettings
    from gpuyard.vendors.selftest.inspector import Inspector

VENDORS: tuple[str, ...] = get_args(Vendor)


@cache
def vendor_profile(vendor: str) -> VendorProfile:
    profile: VendorProfile = _module(vendor, "profile.vendor_profile").PROFILE
    return profile


def vendor_profiles() -> dict[str, VendorProfile]:
    """Return every vendor's profile, by the vendor's name."""
    return {vendor: vendor_profile(vendor) for vendor in VENDORS}


def hardware_backend(vendor: str, host: "Host", report: "EventReporter | None" = None) -> "HardwareBackend":
    """Create a backend for the vendor's GPUs on `host`. The caller closes it."""
    backend: HardwareBackend = _module(vendor, "hardware.backend").BACKEND(host, report)
    return backend


def validation_checks(
    vendor: str, dev: Path, count: int, linked: Sequence[Sequence[str]]
) -> Mapping[str, Check]:
    """Return the checks, by stage, for a container that should have `count` of the vendor's devices.

    `dev` is the container's /dev, and `linked` has the PCI addresses of each group of linked GPUs.
    """

    def skip() -> str:
        raise StageSkipped(f"gpuyard has no checks for {vendor} GPUs")

    module = _optional_module(vendor, "hardware.checks")
    checks: Mapping[str, Check] = module.checks(dev, count, linked) if module else {INJECTION_STAGE: skip}
    return checks


def inspector(vendor: str, host: "Host", backend: "HardwareBackend") -> "Inspector":
    """Create the vendor's part of `gpuyard selftest`, or a generic one if the vendor has none."""
    module = _optional_module(vendor, "hardware.inspector")
    generic = import_module(f"{__package__}.selftest.inspector").Inspector
    inspector_class: type[Inspector] = module.INSPECTOR if module else generic
    return inspector_class(host, backend)


@cache
def vendor_policies() -> Mapping[str, "VendorPolicy"]:
    """Return the reader of each vendor's sections of the ClusterPolicy, for the vendors that have any."""
    modules = {vendor: _optional_module(vendor, "profile.policy") for vendor in VENDORS}
    return {vendor: module for vendor, module in modules.items() if module}


def vendor_settings(spec: "PolicySpec") -> dict[str, "VendorSettings"]:
    """Return what the policy says about every vendor, by the vendor's name."""
    from gpuyard.vendors.policy import VendorSettings

    defaults = dict.fromkeys(VENDORS, VendorSettings())
    return defaults | {vendor: policy.settings(spec) for vendor, policy in vendor_policies().items()}


def vendor_exporters(spec: "PolicySpec", kubelet_root: str) -> dict[str, "VendorExporter"]:
    """Return the vendors' metrics exporters that the policy asks for, by the vendor's name."""
    return {
        vendor: _module(vendor, "profile.exporter").exporter(spec, kubelet_root)
        for vendor, settings in vendor_settings(spec).items()
        if settings.exporter
    }


def importers() -> dict[str, "Importer"]:
    """Return the importer of each vendor whose own operator's settings can be converted."""
    modules = {vendor: _optional_module(vendor, "profile.importer") for vendor in VENDORS}
    return {vendor: module.IMPORTER for vendor, module in modules.items() if module}


@cache
def maintenance_providers() -> tuple["MaintenanceProvider", ...]:
    """Return the providers of the vendors that support any maintenance, in the order of `VENDORS`."""
    modules = (_optional_module(vendor, "maintenance") for vendor in VENDORS)
    return tuple(module.PROVIDER for module in modules if module)


def _module(vendor: str, name: str) -> ModuleType:
    return import_module(f"{__package__}.{vendor}.{name}")


def _optional_module(vendor: str, name: str) -> ModuleType | None:
    return _module(vendor, name) if find_spec(f"{__package__}.{vendor}.{name}") else None

"""The vendors that we know. Each is a package with the modules `dialect`, `daemon` and `hardware.adapter`."""

from importlib import import_module
from typing import TYPE_CHECKING

from gpuyard.vendors.adapter import Adapter, Reporter
from gpuyard.vendors.dialect import Dialect
from gpuyard.vendors.host import Host

if TYPE_CHECKING:  # They would cost the agent pydantic.
    from gpuyard.api.policy.spec import PolicySpec
    from gpuyard.vendors.daemon import Daemon

VENDORS = ("nvidia", "intel")


def dialects() -> dict[str, Dialect]:
    return {name: import_module(f"gpuyard.vendors.{name}.dialect").DIALECT for name in VENDORS}


def adapter(vendor: str, host: Host, report: Reporter | None = None) -> Adapter:
    made: Adapter = import_module(f"gpuyard.vendors.{vendor}.hardware.adapter").ADAPTER(host, report)
    return made


def adapters(host: Host) -> dict[str, Adapter]:
    return {name: adapter(name, host) for name in VENDORS}


def daemons(spec: "PolicySpec", kubelet_root: str) -> dict[str, "Daemon"]:
    return {
        name: import_module(f"gpuyard.vendors.{name}.daemon").daemon(spec, kubelet_root)
        for name in spec.daemons
    }

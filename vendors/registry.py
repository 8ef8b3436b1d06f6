"""The vendors that we know. Each is a package with a `dialect` and a `hardware.adapter` module."""

from importlib import import_module

from gpuyard.vendors.adapter import Adapter
from gpuyard.vendors.dialect import Dialect
from gpuyard.vendors.host import Host

VENDORS = ("nvidia", "intel")


def dialects() -> dict[str, Dialect]:
    return {name: import_module(f"gpuyard.vendors.{name}.dialect").DIALECT for name in VENDORS}


def adapters(host: Host) -> dict[str, Adapter]:
    return {name: import_module(f"gpuyard.vendors.{name}.hardware.adapter").ADAPTER(host) for name in VENDORS}

"""The fork server imports this, so that every fork starts with gpuyard's modules loaded."""

import gc
import importlib
import os
import pkgutil

from gpuyard.vendors.registry import VENDORS

# `gpuyard agent` sets these before it imports gRPC, so they must be set before the imports here too.
os.environ |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}

_MODULES = (
    "gpuyard.cli.gpuyard.main",
    "gpuyard.kubeletplugin.main",
    "gpuyard.controller.main",
    *(f"gpuyard.vendors.{vendor}.hardware.backend" for vendor in VENDORS),
    "e2e.sandbox.fork_server",
    "pytest",  # Each fork imports its parent's main module.
)
# The programs import these only when they need them, which would cost each fork a tenth of a second.
_WHOLE_PACKAGES = (
    "gpuyard.cli.kubectl",
    "gpuyard.inventory.sinks",
    *(f"gpuyard.vendors.{vendor}.profile" for vendor in VENDORS),
)

for name in _MODULES:
    importlib.import_module(name)
for name in _WHOLE_PACKAGES:
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)
gc.freeze()  # A fork's garbage collector then leaves these objects, and so their shared pages, alone.

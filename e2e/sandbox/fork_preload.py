"""The fork server imports this, so that every fork starts with gpuyard's modules loaded."""

import gc
import importlib
import os

# `gpuyard agent` sets these before it imports gRPC, so they must be set before this import too.
os.environ |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}

for name in (
    *("gpuyard.cli.gpuyard.main", "gpuyard.kubeletplugin.main", "gpuyard.controller.main"),
    *("gpuyard.cli.kubectl.main", "gpuyard.cli.kubectl.shared.session", "e2e.sandbox.fork_server"),
    "pytest",  # Each fork imports its parent's main module.
):
    importlib.import_module(name)
gc.freeze()  # A fork's garbage collector then leaves these objects, and so their shared pages, alone.

"""What every fork starts with."""

import gc
import importlib
import os

# As `gpuyard agent` does before it imports gRPC.
os.environ |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}

for name in (
    *("gpuyard.cli.gpuyard.main", "gpuyard.kubeletplugin.main", "gpuyard.controller.main"),
    *("gpuyard.cli.kubectl.main", "gpuyard.cli.kubectl.shared.session", "e2e.sandbox.fork_server"),
    "pytest",  # Each fork imports its parent's main module.
):
    importlib.import_module(name)
gc.freeze()

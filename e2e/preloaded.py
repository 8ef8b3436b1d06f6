"""What every fork starts with."""

import gc
import importlib
import os

# As `gpuyard agent` does before it imports gRPC.
os.environ |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}

for name in (
    *("gpuyard.cli.main", "gpuyard.kubeletplugin.agent", "gpuyard.controller.operator"),
    *("gpuyard.cli.kubectl.main", "gpuyard.cli.kubectl.session", "e2e.forks"),
    "pytest",  # Each fork imports its parent's main module.
):
    importlib.import_module(name)
gc.freeze()

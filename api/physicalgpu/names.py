"""The names, labels and status values of a PhysicalGPU."""

import hashlib
import re
from enum import StrEnum

from gpuyard.api.names import DOMAIN

KIND = "PhysicalGPU"
PLURAL = "physicalgpus"
AGENT_FIELD_MANAGER = "gpu-node-agent"
CONTROLLER_FIELD_MANAGER = "gpu-controller"

NODE_KEY = f"{DOMAIN}/node"
"""The annotation that names the GPU's node and never changes. It is also a label, if the name fits one."""
PORT_ANNOTATION = f"{DOMAIN}/journal-port"
"""The port of an agent that runs directly on its host, and so has no pod through which to find it."""
EXCLUDE_LABEL = f"{DOMAIN}/exclude"
"""An administrator sets this label to `true` to stop gpuyard from managing the GPU."""

MAX_PROFILES = 64
"""The most partition profiles, and the most instances, that a status lists."""

_MAX_NODE_NAME = 230


class Phase(StrEnum):
    PENDING = "Pending"
    INITIALIZING = "Initializing"
    READY = "Ready"
    RECONFIGURING = "Reconfiguring"
    FAILED = "Failed"
    LOST = "Lost"
    PASSTHROUGH = "Passthrough"


class BindingMode(StrEnum):
    COMPUTE = "Compute"
    PASSTHROUGH = "Passthrough"
    UNBOUND = "Unbound"
    UNKNOWN = "Unknown"


class ManagementState(StrEnum):
    MANAGED = "Managed"
    EXCLUDED = "Excluded"
    ORPHANED = "Orphaned"
    UNCLAIMED = "Unclaimed"
    UNKNOWN = "Unknown"


class ConditionType(StrEnum):
    PRESENT = "Present"
    DRIVER_READY = "DriverReady"
    HEALTHY = "HardwareHealthy"
    CONFIGURED = "Configured"
    SELECTED = "Selected"
    IN_USE = "InUse"
    CORDONED = "Cordoned"
    MANAGED = "Managed"
    """The controller writes this condition. The agent writes all the others."""


def object_name(node: str, address: str) -> str:
    """Return the name of the PhysicalGPU at a PCI address. A very long node name is cut and hashed."""
    if len(node) > _MAX_NODE_NAME:
        node = f"{node[:200].rstrip('-.')}-{hashlib.sha256(node.encode()).hexdigest()[:10]}"
    return f"{node}-{re.sub('[:.]', '-', address)}"

"""What a PhysicalGPU is called, and the words in its status."""

import hashlib
import re
from enum import StrEnum

from gpuyard.api.names import DOMAIN

KIND, PLURAL = "PhysicalGPU", "physicalgpus"
AGENT_FIELD_MANAGER, CONTROLLER_FIELD_MANAGER = "gpu-node-agent", "gpu-controller"

NODE_KEY = f"{DOMAIN}/node"
"""An annotation that never changes, and a label too where the name fits one."""
PORT_ANNOTATION = f"{DOMAIN}/journal-port"
"""Set by an agent that runs on the host, and so has no pod to be found by."""
EXCLUDE_LABEL = f"{DOMAIN}/exclude"
"""With `true`, an administrator takes the card out of our hands."""

_MAX_NODE = 230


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
    """The controller's. The others are the agent's."""


def object_name(node: str, address: str) -> str:
    if len(node) > _MAX_NODE:
        node = f"{node[:200].rstrip('-.')}-{hashlib.sha256(node.encode()).hexdigest()[:10]}"
    return f"{node}-{re.sub('[:.]', '-', address)}"

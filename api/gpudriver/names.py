"""The names that a GPUDriver's status, pods and work use."""

from enum import StrEnum

from gpuyard.api.names import DOMAIN

OWNER_PREFIX = "driver/"
"""With the GPUDriver's name after it, this owns the upgrades in a Node's maintenance annotation."""
DIGEST_ANNOTATION = f"{DOMAIN}/driver-digest"
"""On a driver pod: the revision of the driver that it runs."""
TEMPLATE_ANNOTATION = f"{DOMAIN}/driver-template"
"""On a driver pod: a digest of its whole template, including what does not change the driver."""


class DriverStep(StrEnum):
    """The values of `status.nodes[].step` that are not steps of a maintenance."""

    FAILED = "Failed"
    INSTALLING = "Installing"
    WAITING = "Waiting"
    LEFT_ALONE = "LeftAlone"
    DONE = "Done"

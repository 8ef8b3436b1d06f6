"""The reasons of the Warning Events that gpuyard records on pods, and what each advises the pod's owner."""

from enum import StrEnum


class PodEventReason(StrEnum):
    FAULT = "GPUFault"
    """The pod's GPU has a fault, or is lost or hung."""
    TRANSIENT_ERROR = "GPUTransientError"
    """An error of the GPU has destroyed a program's work, and the GPU stays in service."""
    APPLICATION_ERROR = "GPUApplicationError"
    """The pod's own program has caused an error."""
    UNATTRIBUTED_ERROR = "GPUUnattributedError"
    """Some program has caused an error on the pod's GPU, and it is not known whose."""
    EVICTED = "GPUEvicted"
    """The controller has evicted the pod. The agent records all the other reasons."""


ADVICE = {
    PodEventReason.FAULT: (
        "Replace the pod so that it gets another GPU, since a restarted container keeps this one."
    ),
    PodEventReason.TRANSIENT_ERROR: "Restart the program if it has failed or stalled. It needs no change.",
    PodEventReason.APPLICATION_ERROR: (
        "Look for the cause in the program's log. If it fails only on this GPU, tell an administrator."
    ),
    PodEventReason.UNATTRIBUTED_ERROR: (
        "If the program's log shows no GPU error at that time, there is nothing to do."
    ),
    PodEventReason.EVICTED: "If no controller replaces the pod, create it again.",
}
"""Each Event's message ends with these sentences."""

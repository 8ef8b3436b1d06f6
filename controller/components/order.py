"""The components, in the order in which they are applied: Kueue's webhooks may be slow."""

from gpuyard.controller.components import (
    agent,
    classes,
    daemons,
    gpu_classes,
    kueue,
    monitoring,
    mps,
    nfd,
    otlp,
)

COMPONENTS = tuple(
    module.COMPONENT for module in (agent, classes, mps, gpu_classes, otlp, daemons, monitoring, nfd, kueue)
)

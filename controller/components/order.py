"""The components, in the order in which they are applied: Kueue's and KMM's webhooks may be slow."""

from gpuyard.controller.components import (
    agent,
    classes,
    daemons,
    gpu_classes,
    kmm,
    kueue,
    monitoring,
    mps,
    nfd,
    notices,
    otlp,
    runtimes,
)

_MODULES = agent, classes, mps, gpu_classes, notices, runtimes, otlp, daemons, monitoring, nfd, kmm, kueue
COMPONENTS = tuple(module.COMPONENT for module in _MODULES)

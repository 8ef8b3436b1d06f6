"""The components, in the order in which they are applied: Kueue's and KMM's webhooks may be slow."""

from gpuyard.controller.clusterpolicy.components import (
    agent,
    builtin_device_classes,
    gpu_classes,
    kmm,
    kueue_queues,
    monitoring,
    mps,
    nfd,
    node_capabilities,
    otlp,
    runtimes,
    vendor_exporters,
)

_MODULES = (
    agent,
    builtin_device_classes,
    mps,
    gpu_classes,
    node_capabilities,
    runtimes,
    otlp,
    vendor_exporters,
    monitoring,
    nfd,
    kmm,
    kueue_queues,
)
COMPONENTS = tuple(module.COMPONENT for module in _MODULES)

"""Lists the components, in the order in which they are applied."""

from gpuyard.controller.clusterpolicy.components import (
    agent,
    builtin_device_classes,
    kmm,
    kueue_queues,
    monitoring,
    mps,
    nfd,
    node_capabilities,
    otlp,
    runtime_classes,
    runtimes,
    vendor_exporters,
)

COMPONENTS = (
    agent.COMPONENT,
    builtin_device_classes.COMPONENT,
    mps.COMPONENT,
    node_capabilities.COMPONENT,
    runtimes.COMPONENT,
    runtime_classes.COMPONENT,
    otlp.COMPONENT,
    vendor_exporters.COMPONENT,
    monitoring.COMPONENT,
    nfd.COMPONENT,
    # These come last, because their projects' admission webhooks may be slow.
    kmm.COMPONENT,
    kueue_queues.COMPONENT,
)

"""The components, in the order in which they are applied: Kueue's webhooks may be slow."""

from gpuyard.controller.components import agent, classes, daemons, kueue, monitoring, nfd, otlp

COMPONENTS = tuple(module.COMPONENT for module in (agent, classes, otlp, daemons, monitoring, nfd, kueue))

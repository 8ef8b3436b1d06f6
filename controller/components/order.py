"""The components, in the order in which they are applied: Kueue's webhooks may be slow."""

from gpuyard.controller.components import agent, classes, kueue, monitoring, nfd

COMPONENTS = (agent.COMPONENT, classes.COMPONENT, monitoring.COMPONENT, nfd.COMPONENT, kueue.COMPONENT)

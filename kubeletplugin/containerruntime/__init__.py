"""The node's container runtimes: checked by the agent, and configured by `gpuyard runtime`."""

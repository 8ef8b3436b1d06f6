"""The node agent, which advertises a node's GPUs to Kubernetes and sets them up for pods."""

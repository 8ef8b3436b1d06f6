"""`kubectl gpu explain`: why a pod is Pending, stuck or failing. It names nothing from other namespaces."""

"""`kubectl gpu explain`: why a pod is Pending or stuck. It names nothing from any other namespace."""

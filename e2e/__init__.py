"""A throw-away Kubernetes, and the demo and benchmark that run on it."""

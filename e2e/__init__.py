"""A throw-away Kubernetes cluster, and the suites, benchmarks and demo that run on it."""

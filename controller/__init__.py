"""The operator: keeps the cluster as its ClusterPolicy says."""

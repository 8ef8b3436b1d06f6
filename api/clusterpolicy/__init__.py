"""The ClusterPolicy resource."""

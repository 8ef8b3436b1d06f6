"""ClusterPolicy: the one resource that configures gpuyard for a cluster."""

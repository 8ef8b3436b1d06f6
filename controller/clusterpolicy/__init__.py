"""Reconciles the ClusterPolicy: the agent's DaemonSet, the DeviceClasses and the integrations."""

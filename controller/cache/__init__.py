"""The in-memory copy of the cluster from which every reconciler reads."""

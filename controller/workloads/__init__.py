"""What the pods and DaemonSets that different reconcilers create have in common."""

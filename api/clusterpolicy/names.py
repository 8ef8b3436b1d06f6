"""The names in a ClusterPolicy's status that `kubectl gpu` reads without loading the policy's model."""

TAKEN_OVER_CONDITION = "NodesTakenOver"
"""The policy has this condition, as False, while nodes are only observed because an operator serves them."""

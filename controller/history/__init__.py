"""What the controller does with each node's GPUs: status, labels, history and export."""

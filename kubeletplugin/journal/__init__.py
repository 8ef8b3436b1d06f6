"""The node's journal: where each GPU was, which pods used it, and its faults. The controller reads it."""

"""The record of which claims are prepared on this node, which keeps a GPU from being allocated twice."""

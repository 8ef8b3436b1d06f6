"""What the agent and the controller are both built from."""

"""What the agent tells others of its GPUs and their users. No pod waits for any of it."""

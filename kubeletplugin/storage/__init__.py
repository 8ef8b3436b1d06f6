"""The files in the agent's state folder, written so that a crash at any point is safe."""

"""The `kubectl gpu` plugin. It talks to the API server, and imports neither the agent nor the controller."""

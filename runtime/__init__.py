"""The probes, metrics, Events and threads that the agent and the controller both use."""

"""The PhysicalGPU resource. The agent imports only `names` and `facts`, which need no pydantic."""

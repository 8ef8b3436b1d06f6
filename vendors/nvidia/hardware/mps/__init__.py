"""NVIDIA's Multi-Process Service (MPS), with which the containers of one claim share its GPUs."""

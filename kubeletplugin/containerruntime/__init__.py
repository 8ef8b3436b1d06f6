"""The node's container runtimes. The agent only checks them, and `gpuyard runtime` configures them."""

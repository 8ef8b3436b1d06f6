"""The `gpuyard` command, which runs the daemons and the tools for a node. Each subcommand has a module."""

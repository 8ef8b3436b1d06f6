"""Lets `python -m gpuyard.cli` run the `gpuyard` program."""

from gpuyard.cli.gpuyard.main import main

main()

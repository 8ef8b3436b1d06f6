"""Runs `gpuyard` as on a node whose clock is eight hours ahead."""

import time

from gpuyard.cli.gpuyard.main import main as gpuyard_main


def main():
    true_time = time.time
    time.time = lambda: true_time() + 8 * 3600
    gpuyard_main()

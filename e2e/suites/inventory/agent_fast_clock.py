"""`gpuyard`, on a node whose clock is eight hours ahead."""

import time

from gpuyard.cli.gpuyard.main import main as usual


def main():
    true_time = time.time
    time.time = lambda: true_time() + 8 * 3600
    usual()

"""`gpuyard`, with an agent that trusts no token for any time."""

from gpuyard.cli.gpuyard.main import main as usual
from gpuyard.runtime import authorizer


def main():
    authorizer.TRUST_SECONDS = 0
    usual()

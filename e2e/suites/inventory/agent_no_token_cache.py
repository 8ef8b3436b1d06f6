"""`gpuyard`, with an agent that trusts no token for any time."""

from gpuyard.cli.gpuyard.main import main as usual
from gpuyard.kubeletplugin.journal import server


def main():
    server._TRUST_SECONDS = 0
    usual()

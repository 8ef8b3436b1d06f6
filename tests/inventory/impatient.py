"""`gpuyard`, with an agent that trusts no token for any time."""

from gpuyard.cli.main import main as usual
from gpuyard.kubeletplugin.inventory import gate


def main():
    gate._TRUST_SECONDS = 0
    usual()

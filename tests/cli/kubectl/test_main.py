"""How the plugin finds and loads the command that was typed."""

import pkgutil
import subprocess
import sys

import pytest

from gpuyard.cli.kubectl import commands
from gpuyard.cli.kubectl.main import COMMANDS, move_common_flags_last


def test_the_commands_are_exactly_the_modules_of_their_package():
    modules = {
        module.name.removesuffix("_").replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)
    }
    assert modules == COMMANDS.keys()


def test_listing_the_commands_imports_no_kubernetes_client():
    program = "import sys, gpuyard.cli.kubectl.main as main; main.build_app(['--help']); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "gpuyard.cli.kubectl.main" in imported
    assert {"aiohttp", "kubernetes", "pydantic"}.isdisjoint(imported)


@pytest.mark.parametrize(
    ("typed", "reordered"),
    [
        ("-n vision -A explain pod/a", "explain pod/a -n vision -A"),
        ("-ojson --context=prod status", "status -ojson --context=prod"),
        ("status -o json", "status -o json"),
        ("--help", "--help"),
    ],
)
def test_common_flags_may_come_before_the_command(typed, reordered):
    assert move_common_flags_last(typed.split()) == reordered.split()

"""`kubectl gpu`."""

import os
import sys
from collections.abc import Sequence

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.commands import fleet, history, maintenance, migration, partition, service
from gpuyard.cli.kubectl.shared.command import group
from gpuyard.domain.text import printable

_WITH_VALUE = ("-n", "--namespace", "-o", "--output", "--kubeconfig", "--context", "--api-timeout")
_ALONE = ("-A", "--all-namespaces")

app = group("Day-to-day work with a cluster's GPUs.")
for module in (fleet, history, service, maintenance, partition, migration):
    app.add_typer(module.app)


def main() -> None:
    try:
        try:
            app(flags_last(sys.argv[1:]), prog_name="kubectl gpu")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # As under `head`. Python would complain again as it ends.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (GpuyardError, OSError) as error:
        sys.exit(f"kubectl gpu: {printable(' '.join(str(error).split()))}")


def flags_last(words: Sequence[str]) -> list[str]:
    """kubectl takes its common flags before a subcommand too."""
    count = 0
    while count < len(words) and (words[count] in _ALONE or words[count].startswith(_WITH_VALUE)):
        count += 1 + (words[count] in _WITH_VALUE)
    return [*words[count:], *words[:count]]


def complete() -> None:
    """`kubectl_complete-gpu`, which kubectl runs with the words that have been typed."""
    from gpuyard.cli.kubectl.completion import candidates

    *before, last = sys.argv[1:] or [""]
    print(*candidates(typer.main.get_command(app), flags_last(before), last), sep="\n")

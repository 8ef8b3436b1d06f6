"""The entry points of `kubectl gpu` and of its shell completion.

Only the module of the command that was typed is imported, which keeps the start of the plugin short.
"""

import gc
import keyword
import os
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.command import group
from gpuyard.domain.text import printable

COMMANDS = {
    "doctor": "Check that the cluster is set up for gpuyard.",
    "status": "Summarize the fleet and list unusable GPUs.",
    "node": "Show the GPUs of one node in detail.",
    "free": "Count the free GPUs of each class and model.",
    "explain": "Explain why a pod is Pending, stuck or failing.",
    "top": "Show live utilization, memory, heat and power.",
    "find": "Show where a GPU is, or was last seen.",
    "history": "Show where a GPU has been and who used it.",
    "report": "Print a GPU's record for a warranty return.",
    "suspects": "Rank the cards by their faults, and say why.",
    "usage": "Report GPU-hours, allocated and busy.",
    "idle": "List the GPUs that pods have but leave idle.",
    "cordon": "Keep new pods off a GPU.",
    "drain": "Cordon a GPU and evict its pods.",
    "uncordon": "Let new pods use a cordoned GPU again.",
    "clear-faults": "Clear a GPU's faults after a repair.",
    "smoke": "Test free GPUs by running a pod on them.",
    "upgrade": "Plan, watch, pause and resume maintenance.",
    "recovery": "List and approve resets of failed GPUs.",
    "remediation": "Watch, approve and end the repair of faulty GPUs.",
    "partition": "Preview a change to a node's partitions.",
    "import": "Convert the settings of a vendor's operator.",
    "migrate": "Move nodes from a vendor's stack or to DRA, and back.",
}
"""Each command, with the line that `kubectl gpu --help` shows for it.

The module of that name in `commands/`, or `command.py` in the package of that name, has a Typer called `app`.
If `app` has a help text, it is a group of subcommands. Otherwise it holds just the command itself.
"""

_FLAGS_WITH_VALUE = ("-n", "--namespace", "-o", "--output", "--kubeconfig", "--context", "--api-timeout")
_FLAGS_WITHOUT_VALUE = ("-A", "--all-namespaces")


def main() -> None:
    # The collector would walk the imported modules, and then a fleet's objects, again and again.
    gc.disable()
    arguments = move_common_flags_last(sys.argv[1:])
    try:
        try:
            build_app(arguments)(arguments, prog_name="kubectl gpu")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would otherwise fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (GpuyardError, OSError) as error:
        sys.exit(f"kubectl gpu: {printable(' '.join(str(error).split()))}")


def complete() -> None:
    """Run `kubectl_complete-gpu`, which kubectl calls with the words that have been typed so far."""
    from gpuyard.cli.kubectl.completion import completions

    *finished_words, last_word = sys.argv[1:] or [""]
    finished_words = move_common_flags_last(finished_words)
    root = typer.main.get_command(build_app(finished_words))
    print(*completions(root, finished_words, last_word), sep="\n")


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """Load the command that `arguments` name. The others are listed only for the help and for suggestions."""
    wanted = next((word for word in arguments if not word.startswith("-")), None)
    root = group("Inspect and maintain the GPUs of a cluster that runs gpuyard.")
    for name, summary in COMMANDS.items():
        if name == wanted:
            app = _load_command(name)
            root.add_typer(app, name=name if app.info.help else None)
        else:
            root.command(name, help=summary)(lambda: None)
    return root


def _load_command(name: str) -> typer.Typer:
    module_name = f"{name}_" if keyword.iskeyword(name) else name.replace("-", "_")
    module = import_module(f"gpuyard.cli.kubectl.commands.{module_name}")
    is_package = hasattr(module, "__path__")
    if is_package:
        module = import_module(f"{module.__name__}.command")
    app: typer.Typer = module.app
    return app


def move_common_flags_last(words: Sequence[str]) -> list[str]:
    """kubectl also accepts its common flags before the command, where Typer would refuse them."""
    count = 0
    while count < len(words):
        if words[count] in _FLAGS_WITH_VALUE:
            count += 2
        elif words[count] in _FLAGS_WITHOUT_VALUE or words[count].startswith(_FLAGS_WITH_VALUE):
            count += 1
        else:
            break
    return [*words[count:], *words[:count]]

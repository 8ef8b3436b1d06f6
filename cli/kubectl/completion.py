"""Suggests the next word of a command line, in the format that kubectl's shell completion reads."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import printable

# The last line tells the shell whether to complete file names.
_COMPLETE_FILES = ":0"
_COMPLETE_NO_FILES = ":4"
_API_TIMEOUT_SECONDS = 3
# A parameter with one of these metavars is completed from that field of the cluster's PhysicalGPUs.
_FIELD_BY_METAVAR = {"NODE": "node", "GPU": "serial", "SERIAL": "serial"}


def completions(command: Any, finished_words: Sequence[str], last_word: str) -> Iterator[str]:
    """Yield a line for each word that `last_word` could become, and then the directive for the shell."""
    for word in finished_words:
        command = getattr(command, "commands", {}).get(word, command)
    flags: dict[str, Any] = {}
    for parameter in command.params:
        flags |= {name: parameter for name in parameter.opts if name.startswith("-")}
    previous_flag = flags.get(finished_words[-1]) if finished_words else None

    descriptions: dict[str, str] = {}
    if previous_flag and not previous_flag.is_flag:
        metavar = previous_flag.metavar or ""
        if metavar == "FILE":
            yield _COMPLETE_FILES
            return
        values = metavar.split("|") if "|" in metavar else _values_in_cluster(metavar, finished_words)
        descriptions = dict.fromkeys(values, "")
    elif last_word.startswith("-"):
        descriptions = {name: _first_sentence(flag.help) for name, flag in flags.items() if name[:2] == "--"}
    elif hasattr(command, "commands"):
        descriptions = {name: _first_sentence(child.help) for name, child in command.commands.items()}
    else:
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                descriptions |= dict.fromkeys(_values_in_cluster(parameter.metavar, finished_words), "")

    for word, description in descriptions.items():
        if word.startswith(last_word):
            yield f"{printable(word)}\t{description}".rstrip()
    yield _COMPLETE_NO_FILES


def _first_sentence(help_text: str | None) -> str:
    return " ".join((help_text or "").split()).partition(". ")[0].removesuffix(".")


def _values_in_cluster(metavar: str, words: Sequence[str]) -> list[str]:
    """Return the cluster's node names or serials. A cluster that does not answer gives none, and no error."""
    field = _FIELD_BY_METAVAR.get(metavar.strip("[]."))
    if not field:
        return []
    from gpuyard.cli.kubectl.shared.physicalgpus import list_gpu_rows
    from gpuyard.cli.kubectl.shared.session import Session

    word_after = dict(pairwise(part for word in words for part in word.split("=", 1)))
    kubeconfig = word_after.get("--kubeconfig") or os.environ.get("KUBECONFIG")

    async def list_values() -> list[str]:
        async with Session(kubeconfig, word_after.get("--context"), _API_TIMEOUT_SECONDS) as session:
            rows = await list_gpu_rows(await session.client())
        return sorted({getattr(row, field) for row in rows} - {""})

    try:
        return asyncio.run(list_values())
    except (GpuyardError, OSError):
        return []

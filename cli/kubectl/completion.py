"""What may come next on the command line, in the form that kubectl's completion reads."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import printable

_FILES, _NO_FILES = ":0", ":4"
_SECONDS = 3
_FIELDS = {"NODE": "node", "[NODE]...": "node", "GPU": "serial", "[GPU]": "serial", "SERIAL": "serial"}


def candidates(command: Any, before: Sequence[str], last: str) -> Iterator[str]:
    for word in before:
        command = getattr(command, "commands", {}).get(word, command)
    flags = {name: own for own in command.params for name in own.opts if name.startswith("-")}
    valued = flags.get(before[-1]) if before else None
    if valued and valued.metavar == "FILE":
        yield _FILES
        return
    if valued and not valued.is_flag:
        choices = (
            valued.metavar.split("|") if "|" in (valued.metavar or "") else _from_cluster(valued, before)
        )
        found = dict.fromkeys(choices, "")
    elif last.startswith("-"):
        found = {name: own.help or "" for name, own in flags.items() if name.startswith("--")}
    elif hasattr(command, "commands"):
        found = {name: (own.help or "").partition(".")[0] for name, own in command.commands.items()}
    else:
        arguments = (own for own in command.params if own.param_type_name == "argument")
        found = {name: "" for own in arguments for name in _from_cluster(own, before)}
    for name, meaning in found.items():
        if name.startswith(last):
            yield f"{printable(name)}\t{meaning}".rstrip()
    yield _NO_FILES


def _from_cluster(parameter: Any, words: Sequence[str]) -> list[str]:
    if not (field := _FIELDS.get(parameter.metavar)):
        return []
    from gpuyard.cli.kubectl.shared import cluster
    from gpuyard.cli.kubectl.shared.session import Session

    flat = [part for word in words for part in word.split("=", 1)]
    given = dict(zip(flat, flat[1:], strict=False))  # noqa: RUF007

    async def listed() -> list[str]:
        kubeconfig = given.get("--kubeconfig") or os.environ.get("KUBECONFIG")
        async with Session(kubeconfig, given.get("--context"), _SECONDS) as session:
            return sorted(
                {getattr(card, field) for card in await cluster.cards(await session.client())} - {""}
            )

    with suppress(GpuyardError, OSError):
        return asyncio.run(listed())
    return []

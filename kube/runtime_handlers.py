"""Which handlers a node's container runtime has, and which of them a RuntimeClass with no toolkit names."""

from collections import Counter
from collections.abc import Iterable

from gpuyard.kube.objects import Node

STANDARD_HANDLERS = ("runc", "crun")
"""The handlers that runtimes come with, in order of preference. Both inject CDI devices."""


def reported_handlers(node: Node) -> frozenset[str]:
    """The set is empty if the runtime reports none, as containerd before 2.0 does.

    The entry without a name stands for the default handler, which a RuntimeClass cannot refer to.
    """
    entries = node.get("status", {}).get("runtimeHandlers") or ()
    return frozenset(entry["name"] for entry in entries if entry.get("name"))


def has_standard_handler(reported: frozenset[str], handler: str) -> bool:
    """A runtime that reports nothing is taken to have `runc`, which containerd and Docker come with."""
    return handler in reported if reported else handler == STANDARD_HANDLERS[0]


def choose_handler(nodes: Iterable[frozenset[str]], last_resort: str, current: str | None = None) -> str:
    """Return the handler that most nodes have, given what each reports. In a tie, `current` stays.

    `last_resort` counts only on nodes without a standard handler, such as those whose image has a vendor's
    runtime as its only one. Elsewhere it would let a pod choose its own GPUs through a variable.
    """
    votes = Counter[str]()
    for reported, count in Counter(nodes).items():
        standard = [handler for handler in STANDARD_HANDLERS if has_standard_handler(reported, handler)]
        votes.update(dict.fromkeys(standard or reported & {last_resort}, count))
    if not votes:
        return current if current in STANDARD_HANDLERS else STANDARD_HANDLERS[0]
    return max((*STANDARD_HANDLERS, last_resort), key=lambda handler: (votes[handler], handler == current))

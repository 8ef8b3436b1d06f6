"""Chooses the handler of the RuntimeClasses that need no toolkit, for the controller and for forecasts."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuyard.api.names import DOMAIN
from gpuyard.kube.runtime_handlers import choose_handler
from gpuyard.vendors.maintenance_lookup import toolkit_provider


class NodeRuntime(NamedTuple):
    labels: Mapping[str, str]
    ready: bool
    handlers: frozenset[str]
    """The handlers that the node's container runtime reports."""


def default_handler(nodes: Iterable[NodeRuntime], current: str | None = None) -> str:
    """Until a GPU node is known, the other nodes are the best guide to what its runtime will have.

    A node whose kubelet has yet to report has no say.
    """
    everyone = list(nodes)
    voters = [node for node in everyone if has_toolkit_vendors_gpus(node.labels)] or everyone
    reports = (node.handlers for node in voters if node.handlers or node.ready)
    return choose_handler(reports, toolkit_provider().main_handler, current)


def has_toolkit_vendors_gpus(labels: Mapping[str, str]) -> bool:
    return f"{DOMAIN}/{toolkit_provider().vendor}.count" in labels

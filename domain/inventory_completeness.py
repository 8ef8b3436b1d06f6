"""Tells whether a node's PhysicalGPUs describe all of its GPUs, as of one moment."""

from collections.abc import Collection, Mapping
from typing import Any


def is_complete(node_infos: Collection[Mapping[str, Any]]) -> bool:
    """`node_infos` are the `status.nodeInfo` of the node's PhysicalGPUs.

    They disagree while the agent is part of the way through a change, and are too few if one is missing.
    """
    stamps = {(info.get("gpuCount"), info.get("revision")) for info in node_infos}
    return len(stamps) == 1 and all(gpu_count == len(node_infos) for gpu_count, _ in stamps)

"""Finds the value that an earlier release's CRD filled into a policy, where nobody had chosen it."""

from collections.abc import Sequence
from contextlib import suppress

from gpuyard.api.health import XidClass
from gpuyard.api.json_types import Json
from gpuyard.domain.documents import load_json

WITHOUT_UNKNOWN_XIDS = {"health": {"xids": {"unknown": None}}}
"""A merge patch for the spec."""

_PATH = ("spec", "health", "xids", "unknown")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_CLIENT_SIDE_APPLY = "kubectl-client-side-apply"


def has_defaulted_unknown_xids(policy: Json) -> bool:
    """Whether `health.xids.unknown: hardware` is known to be only the former default.

    A server-side apply owns just the fields that it sent. Any other write owns the defaults too, and of
    those only `kubectl apply` notes what it sent. Where that cannot be told, the value is the user's.
    """
    metadata = policy["metadata"]
    if _at(policy, _PATH) != XidClass.HARDWARE or not (entries := metadata.get("managedFields")):
        return False
    owned = [f"f:{name}" for name in _PATH]
    managers = {entry.get("manager") for entry in entries if _at(entry.get("fieldsV1"), owned) is not None}
    if managers == {_CLIENT_SIDE_APPLY}:
        with suppress(KeyError, ValueError):
            return _at(load_json(metadata["annotations"][_LAST_APPLIED].encode()), _PATH) is None
    return not managers


def _at(document: object, path: Sequence[str]) -> object:
    for name in path:
        document = document.get(name) if isinstance(document, dict) else None
    return document

"""Finds the value that an earlier release's CRD filled into a policy, where nobody had chosen it."""

from collections.abc import Sequence
from contextlib import suppress

from gpuyard.api.health import XidClass
from gpuyard.domain.documents import load_json
from gpuyard.kube.objects import GenericObject

WITHOUT_UNKNOWN_XIDS = {"health": {"xids": {"unknown": None}}}
"""The merge patch that removes the value from the spec."""

_PATH = ("spec", "health", "xids", "unknown")
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_CLIENT_SIDE_APPLY = "kubectl-client-side-apply"


def has_defaulted_unknown_xids(policy: GenericObject) -> bool:
    """Return whether `health.xids.unknown: hardware` is known to be only the former default.

    A server-side apply owns just the fields that it sent. Any other write owns the defaults too, and of
    those only `kubectl apply` notes what it sent. Where that cannot be told, the value is the user's.
    """
    metadata = policy["metadata"]
    entries = metadata.get("managedFields")
    if _value_at(policy, _PATH) != XidClass.HARDWARE or not entries:
        return False
    managed_path = [f"f:{name}" for name in _PATH]
    managers = {
        entry.get("manager")
        for entry in entries
        if _value_at(entry.get("fieldsV1"), managed_path) is not None
    }
    if managers == {_CLIENT_SIDE_APPLY}:
        with suppress(KeyError, ValueError):
            return _value_at(load_json(metadata["annotations"][_LAST_APPLIED].encode()), _PATH) is None
    return not managers


def _value_at(document: object, path: Sequence[str]) -> object:
    for name in path:
        document = document.get(name) if isinstance(document, dict) else None
    return document

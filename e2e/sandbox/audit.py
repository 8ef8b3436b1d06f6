"""Reads the API server's audit log, to see which requests the chart's service accounts have made."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from e2e.sandbox.chart import NAMESPACE
from gpuyard.api.json_types import Json

_LOG = "audit.log"
_POLICY = "audit.json"


class Request(NamedTuple):
    account: str
    verb: str
    resource: str
    """It includes any subresource, as in `pods/eviction`."""
    is_write: bool
    """Whether the request stores anything. Reviews, token requests and dry runs do not."""


def flags(folder: Path) -> tuple[str, ...]:
    """Write the audit policy into `folder`, and return the API server's flags for it."""
    rule = {"level": "Metadata", "userGroups": [f"system:serviceaccounts:{NAMESPACE}"]}
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
    (folder / _POLICY).write_text(json.dumps(policy | {"rules": [rule]}))
    return f"--audit-policy-file={_POLICY}", f"--audit-log-path={_LOG}", "--audit-log-maxsize=10000"


class AuditLog:
    def __init__(self, folder: Path) -> None:
        self._path = folder / _LOG
        self._offset = 0

    def count_writes(self, account: str, seconds: float) -> int:
        """Wait that long, and count the account's writes since the last read, apart from Lease renewals."""
        time.sleep(seconds)
        return sum(
            request.account == account and request.is_write and request.resource != "leases"
            for request in self.read_new()
        )

    def read_new(self) -> list[Request]:
        """Return the requests since the last read. A watch counts when it begins."""
        with self._path.open("rb") as log:
            log.seek(self._offset)
            *lines, unfinished = log.read().split(b"\n")
            self._offset = log.tell() - len(unfinished)
        return [_request(event) for event in map(json.loads, lines) if _counts(event)]


def _counts(event: Json) -> bool:
    """A watch is logged twice, when it starts and when it ends. Any other request is logged at its end."""
    if not event.get("objectRef"):
        return False
    is_start = event["stage"] == "ResponseStarted"
    return bool(is_start if event["verb"] == "watch" else not is_start)


def _request(event: Json) -> Request:
    target = event["objectRef"]
    resource = "/".join(target[key] for key in ("resource", "subresource") if key in target)
    is_write = (
        event["verb"] not in ("get", "list", "watch")
        and not resource.endswith(("reviews", "/token"))
        and "dryRun" not in event["requestURI"]
    )
    return Request(event["user"]["username"].rpartition(":")[2], event["verb"], resource, is_write)

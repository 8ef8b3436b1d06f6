"""What the chart's accounts have asked of the API server, by its own audit log."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from e2e.sandbox.chart import NAMESPACE

_LOG, _POLICY = "audit.log", "audit.json"


class Request(NamedTuple):
    account: str
    verb: str
    resource: str
    """With any subresource."""
    stores: bool


def flags(folder: Path) -> tuple[str, ...]:
    rule = {"level": "Metadata", "userGroups": [f"system:serviceaccounts:{NAMESPACE}"]}
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
    (folder / _POLICY).write_text(json.dumps(policy | {"rules": [rule]}))
    return f"--audit-policy-file={_POLICY}", f"--audit-log-path={_LOG}", "--audit-log-maxsize=10000"


class AuditLog:
    def __init__(self, folder: Path) -> None:
        self._path, self._read = folder / _LOG, 0

    def writes(self, account: str, seconds: float) -> int:
        """Since the last look, and for that much longer. Renewals of a Lease are left out."""
        time.sleep(seconds)
        return sum(own.account == account and own.stores and own.resource != "leases" for own in self.news())

    def news(self) -> list[Request]:
        """Since the last call. A watch counts when it begins."""
        with self._path.open("rb") as log:
            log.seek(self._read)
            *lines, unfinished = log.read().split(b"\n")
            self._read = log.tell() - len(unfinished)
        return [
            Request(
                event["user"]["username"].rpartition(":")[2],
                event["verb"],
                resource := "/".join(about[key] for key in ("resource", "subresource") if key in about),
                event["verb"] not in ("get", "list", "watch")
                and not resource.endswith(("reviews", "/token"))
                and "dryRun" not in event["requestURI"],
            )
            for event in map(json.loads, lines)
            if (about := event.get("objectRef"))
            and (event["stage"] == "ResponseStarted") == (event["verb"] == "watch")
        ]

"""Reads kubeconfig files by kubectl's rules, and picks the cluster and the user of one context."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.documents import load_yaml

MAX_BYTES = 4 * 2**20

Entry = dict[str, Any]

_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_TYPES: Mapping[str, type] = {
    **dict.fromkeys(("insecure-skip-tls-verify", "disable-compression", "provideClusterInfo"), bool),
    **dict.fromkeys(("as-groups", "args", "env", "extensions"), list),
    **dict.fromkeys(("as-user-extra", "exec", "auth-provider"), dict),
    **dict.fromkeys((*_PATHS, "server", "tls-server-name", "proxy-url", "namespace", "command"), str),
    **dict.fromkeys(("token", "username", "password", "as", "as-uid"), str),
}
_TYPE_NAMES = {bool: "true or false, without quotes", list: "a list", dict: "a mapping", str: "a string"}


@dataclass(frozen=True, repr=False)
class Context:
    """The entries have only the fields that are set, and their paths are absolute."""

    cluster: Entry
    user: Entry
    namespace: str


def existing(names: str) -> list[Path]:
    """Return the paths in `names` that exist. They are joined as in KUBECONFIG."""
    paths = [Path(name).expanduser() for name in names.split(os.pathsep) if name]
    return [path for path in paths if path.exists()]


def read(paths: list[Path], context_name: str | None) -> Context:
    """The first file that has an entry wins. No error quotes a value, which may be a secret."""
    entries: dict[tuple[str, str], tuple[Entry, Path]] = {}
    for path in paths:
        document = _document(path)
        context_name = context_name or document.get("current-context")
        for part in ("cluster", "user", "context"):
            listed = document.get(f"{part}s") or []
            for entry in listed:
                entries.setdefault((part, entry["name"]), (entry.get(part) or {}, path.absolute().parent))
            if len({entry["name"] for entry in listed}) < len(listed):
                raise GpuyardError(f"two {part}s in {path} have the same name")
    if not context_name:
        raise GpuyardError("it has no current-context")

    def find(part: str, name: str) -> Entry:
        if (part, name) not in entries:
            raise GpuyardError(f"it has no {part} named {name!r:.100}")
        return _checked(*entries[part, name], f"the {part} {name!r:.100}")

    context = find("context", context_name)
    user = find("user", context["user"]) if "user" in context else {}
    return Context(find("cluster", context.get("cluster", "")), user, context.get("namespace", "default"))


def _document(path: Path) -> Entry:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise GpuyardError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, too large for a kubeconfig")
    return load_yaml(data, str(path), last_key_wins=True) or {}


def _checked(given: Entry, folder: Path, subject: str) -> Entry:
    entry = {key: value for key, value in given.items() if value not in (None, "", [], {})}
    for key, value in entry.items():
        if not isinstance(value, _TYPES.get(key, object)):
            raise GpuyardError(f"{key} of {subject} must be {_TYPE_NAMES[_TYPES[key]]}")
    # A command without a slash is looked for in PATH.
    paths = (*_PATHS, "command") if os.sep in entry.get("command", "") else _PATHS
    entry |= {key: str(folder / entry[key]) for key in paths if key in entry}
    if "exec" in entry:
        entry["exec"] = _checked(entry["exec"], folder, f"the exec plugin of {subject}")
    return entry

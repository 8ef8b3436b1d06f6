"""The one apply-and-prune.

Each object carries an annotation with a digest of what we asked for, and one of what the server made of
that. So defaults, dropped fields and webhooks cause no second write, while any later edit is noticed.
We own the labels and the top-level fields of the spec that we set, and leave the rest alone.

There are no owner references: deleting the policy in the foreground would take the agent from under its pods.
"""

import hashlib
import json
import logging
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache.managed_kinds import IMMUTABLE_FIELDS
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind, is_terminating

log = logging.getLogger(__name__)

APPLIED_ANNOTATION = f"{DOMAIN}/applied"
RECORD_VERSION = 1


@dataclass
class ApplyResult:
    wrote: bool = False
    foreign: list[str] = field(default_factory=list)
    """Objects that we want, and somebody else has made."""
    failures: list[str] = field(default_factory=list)
    retryable_error: str | None = None
    """A failure that may pass by itself."""

    def problem_with(self, kind: Kind, name: str) -> str | None:
        """With one object."""
        if (title := f"{kind.name} {name}") in self.foreign:
            return f"{title} exists, and gpuyard did not make it"
        return next((text for text in self.failures if text.startswith((f"{title}:", f"{title} "))), None)


def is_ours(item: Json) -> bool:
    """A copy that somebody made under another name has our annotation too, and is theirs."""
    return _record(item).get("name") == _name(item)


async def apply_and_prune(
    client: Client, stored: Mapping[Kind, Sequence[Json]], wanted: Sequence[Json]
) -> ApplyResult:
    """One object's failure does not stop the rest."""
    outcome = ApplyResult()
    by_kind = {kind: {_name(w): w for w in wanted if w["kind"] == kind.name} for kind in stored}
    for kind, items in reversed(list(stored.items())):
        for item in items:
            if _name(item) not in by_kind[kind] and not is_terminating(item):
                await _attempt(outcome, kind, item, _remove(client, kind, item))
    for kind, items in stored.items():
        known = {_name(item): item for item in items}
        for name, item in by_kind[kind].items():
            await _attempt(outcome, kind, item, _put(client, kind, item, known.get(name), outcome))
    return outcome


async def _attempt(outcome: ApplyResult, kind: Kind, item: Json, write: Awaitable[bool]) -> None:
    try:
        outcome.wrote |= await write
    except ApiError as error:
        if error.status == HTTPStatus.CONFLICT:  # What we know is out of date, so the pass starts over.
            raise
        outcome.failures.append(f"{kind.name} {_name(item)}: {error}")
        outcome.retryable_error = str(error) if error.retryable else outcome.retryable_error


async def _remove(client: Client, kind: Kind, item: Json) -> bool:
    await client.delete(_path(kind, item), {"uid": item["metadata"]["uid"]})
    log.info("removed", extra={"kind": kind.name, "object": _name(item)})
    return True


async def _put(client: Client, kind: Kind, wanted: Json, stored: Json | None, outcome: ApplyResult) -> bool:
    wanted = _with(wanted, labels=wanted["metadata"]["labels"] | MANAGED_BY)
    # The listing was by label, which somebody may have taken off.
    stored = stored or await client.get_or_none(_path(kind, wanted))
    if stored and not is_ours(stored):
        outcome.foreign.append(f"{kind.name} {_name(stored)}")
        return False
    if stored and is_terminating(stored):
        outcome.failures.append(
            f"{kind.name} {_name(stored)} is being deleted, and is made again once it has gone"
        )
        return False
    record = {
        "version": RECORD_VERSION,
        "name": _name(wanted),
        "labels": sorted(wanted["metadata"]["labels"]),
        "asked": _digest(wanted, wanted),
    }
    if stored and _record(stored) == record | {"stored": _digest(stored, wanted)}:
        return False
    if (
        stored
        and (fixed := IMMUTABLE_FIELDS.get(kind))
        and stored["spec"].get(fixed) != wanted["spec"][fixed]
    ):
        await _remove(client, kind, stored)
        stored = None
    written = await _write(client, kind, wanted, stored, record | {"stored": record["asked"]})
    if (digest := _digest(written, wanted)) != record["asked"]:
        annotations = {APPLIED_ANNOTATION: json.dumps(record | {"stored": digest})}
        metadata = {"uid": written["metadata"]["uid"], "annotations": annotations}
        await client.patch(_path(kind, wanted), {"metadata": metadata})
    log.info("updated" if stored else "made", extra={"kind": kind.name, "object": _name(wanted)})
    return True


async def _write(client: Client, kind: Kind, wanted: Json, stored: Json | None, record: Json) -> Json:
    labels, annotations = wanted["metadata"]["labels"], {APPLIED_ANNOTATION: json.dumps(record)}
    if not stored:
        body = _with(wanted, annotations=annotations)
        return await client.create(kind.path(wanted["metadata"].get("namespace")), body)
    before, earlier = stored["metadata"], _record(stored).get("labels")
    others = {k: v for k, v in before.get("labels", {}).items() if k not in (earlier or ())}
    body = _with(stored, labels=others | labels, annotations=before["annotations"] | annotations)
    content = _content(wanted)
    body |= {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        content: stored.get(content, {}) | wanted[content],
    }
    return await client.replace(_path(kind, wanted), body)


def _digest(item: Json, wanted: Json) -> str:
    """Of those parts of `item` that `wanted` sets."""
    labels, spec = item["metadata"].get("labels", {}), item.get(_content(wanted), {})
    parts = (
        {key: labels.get(key) for key in wanted["metadata"]["labels"]},
        {k: spec.get(k) for k in wanted[_content(wanted)]},
    )
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _content(wanted: Json) -> str:
    return next(key for key in ("data", "scheduling", "spec") if key in wanted)


def _record(item: Json) -> Json:
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        return {**json.loads(item["metadata"]["annotations"][APPLIED_ANNOTATION])}
    return {}


def _with(item: Json, **metadata: Mapping[str, str]) -> Json:
    return item | {"metadata": item["metadata"] | metadata}


def _name(item: Json) -> str:
    return "/".join(filter(None, (item["metadata"].get("namespace"), item["metadata"]["name"])))


def _path(kind: Kind, item: Json) -> str:
    return kind.path(item["metadata"].get("namespace"), item["metadata"]["name"])

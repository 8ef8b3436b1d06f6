"""Creates, updates and deletes the objects that the controller makes, until they are as wanted.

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
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.cache.managed_kinds import IMMUTABLE_FIELDS
from gpuyard.controller.framework.context import Context
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import ObjectT

log = logging.getLogger(__name__)

APPLIED_ANNOTATION = f"{DOMAIN}/applied"

_RECORD_VERSION = 1

_Object = Mapping[str, Any]
"""An object of any of the managed kinds, which share nothing but their metadata."""


@dataclass
class ApplyResult:
    wrote: bool = False
    foreign: list[str] = field(default_factory=list)
    """The kind and name of each wanted object that somebody else has made."""
    failures: list[str] = field(default_factory=list)
    retryable_error: str | None = None
    """One of those failures that may pass by itself."""
    _failures_by_title: dict[str, str] = field(default_factory=dict, init=False)

    def add_failure(self, title: str, message: str) -> None:
        self.failures.append(message)
        self._failures_by_title[title] = message

    def problem_with(self, kind: Kind[Any], name: str) -> str | None:
        """Return why the named object is not as wanted, if it is not."""
        title = f"{kind.name} {name}"
        if title in self.foreign:
            return f"{title} exists, and gpuyard did not make it"
        return self._failures_by_title.get(title)


def is_ours(item: _Object) -> bool:
    """A copy that somebody made under another name has our annotation too, but is theirs."""
    return _applied_record(item).get("name") == _name(item)


def managed_objects(cache: ClusterCache, kind: Kind[ObjectT]) -> list[ObjectT]:
    """Return the cached objects of that kind that we made and that still have our label, sorted by name."""
    labelled = [
        item
        for item in cache.objects(kind).values()
        if MANAGED_BY.items() <= item["metadata"].get("labels", {}).items()
    ]
    return sorted(filter(is_ours, labelled), key=_name)


async def apply_and_prune(
    context: Context, stored: Mapping[Kind[Any], Sequence[_Object]], wanted: Sequence[Json]
) -> ApplyResult:
    """Delete the `stored` objects that are not `wanted`, and then write the wanted ones that differ.

    Kinds are written in the order of `stored`, and deleted in the reverse. One object's failure does not
    stop the rest, but a conflict is raised, since it shows that what we know is out of date.
    """
    applier = _Applier(context)
    wanted_by_kind = {
        kind: {_name(item): item for item in wanted if item["kind"] == kind.name} for kind in stored
    }
    for kind, items in reversed(list(stored.items())):
        for item in items:
            if _name(item) not in wanted_by_kind[kind] and "deletionTimestamp" not in item["metadata"]:
                await applier.attempt(kind, item, applier.delete(kind, item))
    for kind, items in stored.items():
        stored_by_name = {_name(item): item for item in items}
        for name, item in wanted_by_kind[kind].items():
            await applier.attempt(kind, item, applier.put(kind, item, stored_by_name.get(name)))
    return applier.result


class _Applier:
    def __init__(self, context: Context) -> None:
        self.result = ApplyResult()
        self._client = context.client
        self._cache = context.cache

    async def attempt(self, kind: Kind[Any], item: _Object, write: Awaitable[None]) -> None:
        try:
            await write
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT:
                raise
            self.result.add_failure(_title(kind, item), f"{_title(kind, item)}: {error}")
            if error.retryable:
                self.result.retryable_error = str(error)

    async def delete(self, kind: Kind[Any], item: Any) -> None:
        await self._client.delete(_path(kind, item), {"uid": item["metadata"]["uid"]})
        self._cache.record_deletion(kind, item)
        self.result.wrote = True
        log.info("removed", extra={"kind": kind.name, "object": _name(item)})

    async def put(self, kind: Kind[Any], wanted: _Object, known: _Object | None) -> None:
        wanted = _with_metadata(wanted, labels=wanted["metadata"]["labels"] | MANAGED_BY)
        # The caller knows only the objects that have our label, which somebody may have taken off.
        stored = known or await self._client.get_or_none(_path(kind, wanted))
        title = _title(kind, wanted)
        if stored and not is_ours(stored):
            self.result.foreign.append(title)
            return
        if stored and "deletionTimestamp" in stored["metadata"]:
            self.result.add_failure(title, f"{title} is being deleted, and is made again once it has gone")
            return
        record = {
            "version": _RECORD_VERSION,
            "name": _name(wanted),
            "labels": sorted(wanted["metadata"]["labels"]),
            "asked": _digest(wanted, wanted),
        }
        if stored and _applied_record(stored) == record | {"stored": _digest(stored, wanted)}:
            return
        if stored and _changes_immutable_field(kind, stored, wanted):
            await self.delete(kind, stored)
            stored = None
        written = await self._write(kind, wanted, stored, record | {"stored": record["asked"]})
        self._cache.record_write(kind, written)
        self.result.wrote = True
        stored_digest = _digest(written, wanted)
        if stored_digest != record["asked"]:
            annotations = {APPLIED_ANNOTATION: json.dumps(record | {"stored": stored_digest})}
            metadata = {"uid": written["metadata"]["uid"], "annotations": annotations}
            self._cache.record_write(
                kind, await self._client.patch(_path(kind, wanted), {"metadata": metadata})
            )
        log.info("updated" if stored else "made", extra={"kind": kind.name, "object": _name(wanted)})

    async def _write(self, kind: Kind[Any], wanted: _Object, stored: _Object | None, record: Json) -> Any:
        annotations = {APPLIED_ANNOTATION: json.dumps(record)}
        if not stored:
            body = _with_metadata(wanted, annotations=annotations)
            return await self._client.create(kind.path(wanted["metadata"].get("namespace")), body)
        our_earlier_labels = _applied_record(stored).get("labels") or ()
        stored_labels = stored["metadata"].get("labels", {})
        others_labels = {key: value for key, value in stored_labels.items() if key not in our_earlier_labels}
        body = _with_metadata(
            stored,
            labels=others_labels | wanted["metadata"]["labels"],
            annotations=stored["metadata"]["annotations"] | annotations,
        )
        content = _content_key(wanted)
        body |= {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            content: stored.get(content, {}) | wanted[content],
        }
        return await self._client.replace(_path(kind, wanted), body)


def _changes_immutable_field(kind: Kind[Any], stored: _Object, wanted: _Object) -> bool:
    if "handler" in wanted:  # A RuntimeClass has no spec.
        return bool(stored["handler"] != wanted["handler"])
    name = IMMUTABLE_FIELDS.get(kind)
    return name is not None and stored["spec"].get(name) != wanted["spec"][name]


def _digest(item: _Object, wanted: _Object) -> str:
    """Return a digest of those parts of `item` that `wanted` sets."""
    labels = item["metadata"].get("labels", {})
    content_key = _content_key(wanted)
    content = item.get(content_key, {})
    parts = [
        {key: labels.get(key) for key in wanted["metadata"]["labels"]},
        {key: content.get(key) for key in wanted[content_key]},
    ]
    if "handler" in wanted:
        parts.append({"handler": item["handler"]})
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _content_key(wanted: _Object) -> str:
    """A ConfigMap has `data`, and a RuntimeClass has `scheduling`, where other kinds have `spec`."""
    return next(key for key in ("data", "scheduling", "spec") if key in wanted)


def _applied_record(item: _Object) -> Json:
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        return {**json.loads(item["metadata"]["annotations"][APPLIED_ANNOTATION])}
    return {}


def _with_metadata(item: _Object, **metadata: Mapping[str, str]) -> Json:
    return {**item, "metadata": item["metadata"] | metadata}


def _name(item: _Object) -> str:
    return "/".join(filter(None, (item["metadata"].get("namespace"), item["metadata"]["name"])))


def _title(kind: Kind[Any], item: _Object) -> str:
    return f"{kind.name} {_name(item)}"


def _path(kind: Kind[Any], item: _Object) -> str:
    return kind.path(item["metadata"].get("namespace"), item["metadata"]["name"])

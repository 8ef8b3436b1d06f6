"""Reads what `kubectl gpu import` needs of a live cluster. It sends nothing but GET requests."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_POLICY, CONFIG_MAP, Kind
from gpuyard.vendors.importing.document import Document
from gpuyard.vendors.registry import importers

_SOURCE = "the cluster"


@dataclass(frozen=True)
class Installation:
    """Where the result is to go. A second ClusterPolicy would be ignored, so the default is the chart's."""

    policy_name: str = "default"
    namespace: str = "gpuyard"
    spec: Json = field(default_factory=dict)
    """The spec of the policy that is in force, if there is one."""


async def find_installation(client: Client) -> Installation:
    for policy in await if_allowed(client.list_or_none(CLUSTER_POLICY.path())) or ():
        # Only the policy that is in force has this field.
        if namespace := policy.get("status", {}).get("namespace"):
            return Installation(policy["metadata"]["name"], namespace, policy["spec"])
    return Installation()


async def list_documents(client: Client) -> list[Document]:
    """Return the objects in which the vendors' operators keep their settings, the oldest first."""
    kinds = [
        Kind[Any](kind.api_version, kind.name, kind.plural)
        for importer in importers().values()
        for kind in importer.kinds
    ]
    listings = await asyncio.gather(*(client.list_or_none(kind.path()) for kind in kinds))
    return [
        _document(kind, item)
        for kind, items in zip(kinds, listings, strict=True)
        for item in sorted(items or (), key=lambda item: item["metadata"]["creationTimestamp"])
    ]


async def fetch_config_maps(
    client: Client, wanted: Mapping[str, Document], documents: Iterable[Document], namespace: str | None
) -> list[Document]:
    """Look only in the operator's own namespace, since any tenant could have a ConfigMap of the same name."""
    homes = {_group(document): document.home_namespace for document in documents if document.home_namespace}
    found = []
    for name, referrer in wanted.items():
        home = namespace or referrer.home_namespace or homes.get(_group(referrer))
        if home and (item := await client.get_or_none(CONFIG_MAP.path(home, name))):
            found.append(_document(CONFIG_MAP, dict(item)))
    return found


def _group(document: Document) -> str:
    return document.text_at("apiVersion").partition("/")[0]


def _document(kind: Kind[Any], item: Json) -> Document:
    return Document(_SOURCE, item | {"apiVersion": kind.api_version, "kind": kind.name})

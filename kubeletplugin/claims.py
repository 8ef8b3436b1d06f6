"""Reads our part of a ResourceClaim's allocation."""

from dataclasses import dataclass
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.client import Client, Json
from gpuyard.kube.kinds import CLAIM


@dataclass(frozen=True)
class Result:
    request: str
    """Without the subrequest of a `firstAvailable`, as containers name it."""
    device: str
    admin: bool
    config: Any
    """The opaque parameters that apply, or None."""


async def fetch(client: Client, namespace: str, name: str) -> Json | None:
    return await client.find(CLAIM.path(namespace, name))


def results(claim: Json | None, uid: str, driver: str, pool: str) -> list[Result]:
    """Raises GpuyardError unless this is the claim with `uid`, allocated, and on this node."""
    if claim is None:
        raise GpuyardError("it no longer exists")
    if claim["metadata"]["uid"] != uid:
        raise GpuyardError(f"it was replaced by one with the UID {claim['metadata']['uid']}")
    if (allocation := claim.get("status", {}).get("allocation")) is None:
        raise GpuyardError("it is not allocated")
    devices = allocation.get("devices", {})
    ours = [result for result in devices.get("results", []) if result["driver"] == driver]
    if ours and all(result["pool"] != pool for result in ours):
        raise GpuyardError(f"its GPUs are on {ours[0]['pool']}, and this node is {pool}")
    configs = [
        config for config in devices.get("config", []) if config.get("opaque", {}).get("driver") == driver
    ]
    return [
        Result(
            request=result["request"].partition("/")[0],
            device=result["device"],
            admin=bool(result.get("adminAccess")),
            config=_winning_config(configs, result["request"]),
        )
        for result in ours
        if result["pool"] == pool
    ]


def pods(claim: Json | None, uid: str) -> list[str]:
    """The names of those that the claim with `uid` is reserved for."""
    users = (
        claim.get("status", {}).get("reservedFor", []) if claim and claim["metadata"]["uid"] == uid else []
    )
    return [user["name"] for user in users if user["resource"] == "pods"]


def _winning_config(configs: list[Json], request: str) -> Any:
    """A claim's entry outranks a class's, and a later one an earlier. Entries are never merged."""
    names = {request, request.partition("/")[0]}
    applying = [config for config in configs if not config.get("requests") or names & set(config["requests"])]
    applying.sort(key=lambda config: config.get("source") == "FromClaim")
    return applying[-1]["opaque"].get("parameters") if applying else None

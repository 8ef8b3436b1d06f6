"""What has to happen before an upgrade and before an uninstall. The chart runs both as Jobs."""

import asyncio
import time

from gpuyard.api.crds import definitions
from gpuyard.api.errors import GpuyardError
from gpuyard.controller import holders, status
from gpuyard.controller.observer import list_slices
from gpuyard.controller.policies import is_guarded
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, Json
from gpuyard.kube.conditions import conditions
from gpuyard.kube.kinds import is_deleted

_POLL_SECONDS = 0.5


async def apply_crds(client: Client) -> None:
    # Helm 4 applies crds/ at each install, and would fail on fields that another manager has.
    for name, crd in definitions().items():
        await client.apply(kinds.CRD.path(name=name), crd, manager="helm")


async def tear_down(client: Client, seconds: float) -> None:
    """Delete every policy and wait for the controller to clean up, unless a pod would be stranded."""
    deadline, deleted = time.monotonic() + seconds, False
    while policies := await client.items(kinds.POLICY.path()):
        if found := holders.tenants(await holders.find(client, await list_slices(client))):
            state = "The policy goes once they have ended" if deleted else "Nothing was removed"
            raise GpuyardError(
                f"these pods have GPU claims, and could not end without the agent: {holders.named(found)}. "
                f"{state}; delete them and try again"
            )
        if pools := [item["metadata"]["name"] for item in await client.items(kinds.DRIVER.path()) or ()]:
            raise GpuyardError(
                f"these GPUDrivers would be left with no controller: {', '.join(pools)}; delete them first"
            )
        # The one in force goes last, or another would take its place.
        for policy in sorted(policies, key=is_guarded):
            if not is_deleted(policy):
                metadata = policy["metadata"]
                await client.delete(kinds.POLICY.path(name=metadata["name"]), {"uid": metadata["uid"]})
        deleted = True
        if time.monotonic() > deadline:
            raise GpuyardError(f"after {seconds:g} s, {_holdup(policies[0])}")
        await asyncio.sleep(_POLL_SECONDS)


def _holdup(policy: Json) -> str:
    ready = conditions(policy).get(status.READY, {})
    why = (
        ready["message"]
        if ready.get("reason") in ("TearingDown", "NodesInUse", "Restoring")
        else "is the controller running?"
    )
    return f"the policy {policy['metadata']['name']} is still there: {why}"

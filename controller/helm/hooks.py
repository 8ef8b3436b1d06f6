"""What has to happen before an upgrade and before an uninstall. The chart runs both as Jobs."""

import asyncio
import time
from collections.abc import Sequence

from gpuyard.api.crds import definitions
from gpuyard.api.errors import GpuyardError
from gpuyard.api.history import CONTROLLER_NAME
from gpuyard.api.names import DOMAIN
from gpuyard.controller import consumers
from gpuyard.controller.cache.policy import has_finalizer
from gpuyard.controller.cache.views import SliceView
from gpuyard.controller.clusterpolicy import status
from gpuyard.controller.helm import field_managers
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import is_terminating
from gpuyard.kube.objects import GenericObject

_POLL_SECONDS = 0.5
_CHART_VALUES_FIELD = ("metadata", "annotations", f"{DOMAIN}/chart-values")
_TEARDOWN_REASONS = ("TearingDown", "NodesInUse", "Restoring", "NodeFailed")


async def apply_crds(client: Client) -> None:
    # Helm 4 applies crds/ at each install, and would fail on fields that another manager has.
    for name, crd in definitions().items():
        await client.apply(kinds.CRD.path(name=name), crd, manager="helm")


async def prepare_upgrade(
    client: Client, namespace: str, policy: str | None, changed: Sequence[Sequence[str]]
) -> None:
    """Apply the CRDs, and let Helm change the Deployment and the `changed` fields of the policy's spec."""
    await apply_crds(client)
    await field_managers.release_to_helm(
        client, kinds.DEPLOYMENT.path(namespace, CONTROLLER_NAME), [("spec",)]
    )
    if policy:
        # The other fields keep their managers, or Helm would remove them along with a section of its own.
        fields = [_CHART_VALUES_FIELD, *(("spec", *field) for field in changed)]
        await field_managers.release_to_helm(client, kinds.CLUSTER_POLICY.path(name=policy), fields)


async def reason_not_an_uninstall(client: Client, namespace: str, job_name: str) -> str | None:
    """Return None if the Job was made by a program that runs it as a hook, and so only to uninstall.

    Helm's record of the release would not tell: Argo CD keeps none, Flux may keep it in another namespace,
    and it still says `uninstalling` after an uninstall that was refused.
    """
    job = await client.get(kinds.JOB.path(namespace, job_name))
    makers = field_managers.managers_of(job, ("spec", "template"))
    deployment = await client.get_or_none(kinds.DEPLOYMENT.path(namespace, CONTROLLER_NAME))
    # A program that embeds Helm may go by any name, but it has written the release under that name.
    installers = field_managers.managers_of(deployment, field_managers.RELEASE_NAME) if deployment else set()
    runs_hooks = any("helm" in name or name.startswith("argocd") or name in installers for name in makers)
    if runs_hooks and not field_managers.managers_of(job, field_managers.LAST_APPLIED):
        return None
    return (
        f"the Job {namespace}/{job_name} was applied by {', '.join(sorted(makers)) or 'an unknown program'}, "
        "and is not part of an uninstall by Helm, Flux or Argo CD"
    )


async def tear_down(client: Client, seconds: float) -> None:
    """Delete every policy and wait for the controller to clean up, unless a pod would be stranded."""
    deadline = time.monotonic() + seconds
    has_deleted = False
    while policies := await client.list_or_none(kinds.CLUSTER_POLICY.path()):
        await _refuse_if_pods_have_claims(client, has_deleted=has_deleted)
        await _refuse_if_drivers_exist(client)
        # The policy in force goes last, or another would take its place.
        for policy in sorted(policies, key=has_finalizer):
            if not is_terminating(policy):
                metadata = policy["metadata"]
                await client.delete(
                    kinds.CLUSTER_POLICY.path(name=metadata["name"]), {"uid": metadata["uid"]}
                )
        has_deleted = True
        if time.monotonic() > deadline:
            raise GpuyardError(f"after {seconds:g} s, {_describe_remaining(policies[0])}")
        await asyncio.sleep(_POLL_SECONDS)


async def _refuse_if_pods_have_claims(client: Client, *, has_deleted: bool) -> None:
    listed = await client.list_or_none(kinds.RESOURCE_SLICE.path())
    slices = [view for view in map(SliceView.from_object, listed or ()) if view]
    workloads = consumers.workloads_only(await consumers.list_claim_consumers(client, slices))
    if workloads:
        state = "The policy goes once they have ended" if has_deleted else "Nothing was removed"
        raise GpuyardError(
            "these pods have GPU claims, and could not end without the agent: "
            f"{consumers.join_names(workloads)}. {state}; delete them and try again"
        )


async def _refuse_if_drivers_exist(client: Client) -> None:
    drivers = await client.list_or_none(kinds.GPU_DRIVER.path())
    if drivers:
        names = ", ".join(driver["metadata"]["name"] for driver in drivers)
        raise GpuyardError(f"these GPUDrivers would be left with no controller: {names}; delete them first")


def _describe_remaining(policy: GenericObject) -> str:
    ready = conditions_by_type(policy).get(status.READY, {})
    cause = ready["message"] if ready.get("reason") in _TEARDOWN_REASONS else "is the controller running?"
    return f"the policy {policy['metadata']['name']} is still there: {cause}"

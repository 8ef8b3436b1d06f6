"""Checks that pods which ask for GPUs in `resources.limits` can run on the nodes in `dra` mode."""

from collections.abc import AsyncIterator, Sequence

from gpuyard.allocator.resource_classes import NOT_SERVED
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared import feature_gates
from gpuyard.cli.kubectl.shared.cluster import node_statuses
from gpuyard.cli.kubectl.shared.physicalgpus import list_gpu_rows_or_none
from gpuyard.cli.kubectl.shared.unserved_resources import (
    CURE_INTRODUCTION,
    GATE_IS_OFF,
    find_unserved_resources,
    policy_in_force,
)
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.objects import GenericObject

CHECK = "resources"


async def check_extended_resources(
    client: Client, policies: Sequence[GenericObject], selector: str | None
) -> AsyncIterator[Finding]:
    policy = policy_in_force(policies)
    if not policy:
        # On a cluster with no DRA at all, the check of the gates already advises dp mode.
        serves_dra = await feature_gates.serves_dra(client)
        if serves_dra and not await feature_gates.is_gate_on(client, feature_gates.EXTENDED_RESOURCE):
            message = f"pods that ask for nvidia.com/gpu will stay Pending in dra mode, because {GATE_IS_OFF}"
            fix = "To run such pods, replace that default with --set policy.spec.resourceRegistration=dp"
            yield Finding(CHECK, Result.WARNING, message, fix)
        return

    report = conditions_by_type(policy).get("DeviceClassesReady", {}).get("message", "")
    for obstacle in report.split(NOT_SERVED)[1:]:
        # The reconciler may add a clause of its own, which must not end up in a command.
        cause, _, rest = obstacle.removesuffix(". ").partition("; ")
        fix = rest.partition("; ")[0]
        yield Finding(CHECK, Result.WARNING, NOT_SERVED + cause, fix[:1].upper() + fix[1:])

    nodes = await node_statuses(client, selector)
    gpus = [row for row in await list_gpu_rows_or_none(client) or () if row.node in nodes]
    if unserved := await find_unserved_resources(client, policies, gpus):
        result = Result.FAILED if unserved.pods else Result.WARNING
        yield Finding(CHECK, result, unserved.message, f"{CURE_INTRODUCTION}\n{unserved.cure}")

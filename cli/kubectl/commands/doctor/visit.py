"""Runs every check at once. One that cannot be made says so, and stops no other."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict

from gpuyard.api.json_types import Json
from gpuyard.cli.kubectl.commands.doctor import cluster, gpus, kueue, nodes
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared import cluster as fleet
from gpuyard.cli.kubectl.shared import controller_client
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import CLUSTER_POLICY
from gpuyard.kube.versions import server_version

_COLUMNS: dict[str, Cell] = {
    "CHECK": "check",
    "RESULT": lambda own: RedText(own["result"]) if own["result"] is Result.FAILED else own["result"],
    "FINDING": "message",
}


async def examine(
    client: Client, namespace: str | None, selector: str | None, kueue_config: str, *, only_kueue: bool
) -> CommandResult:
    server = await server_version(client)
    policies = await fleet.if_allowed(client.list_or_none(CLUSTER_POLICY.path())) or []
    policy: Json | None = next((own for own in policies if own.get("status", {}).get("namespace")), None)
    checks = {"kueue": kueue.check(client, kueue_config, asked=only_kueue)}
    if not only_kueue:
        namespace = namespace or await controller_client.find_controller_namespace(client)
        checks = {
            "kubernetes": cluster.versions(client, server),
            "gates": cluster.gates(client, server),
            "nodes": nodes.check(client, selector, policy),
            "gpus": gpus.check(client, selector),
            "pod-security": cluster.pod_security(client, namespace, installed=bool(policy)),
            "rivals": cluster.rivals(client),
            "gpuyard": cluster.installation(policies),
            **checks,
        }
    results = await asyncio.gather(*(_collect(name, check) for name, check in checks.items()))
    found = [asdict(own) for some in results for own in some]
    fixes = [
        line for own in found if own["fix"] for line in ("", *f"{own['check']}: {own['fix']}".splitlines())
    ]
    parts: list[str | Table] = [
        Table(found, {**_COLUMNS, "FIX": "fix"}, shown=False),
        Table(found, _COLUMNS),
        *fixes,
    ]
    return CommandResult({"findings": found}, parts, any(own["result"] is Result.FAILED for own in found))


async def _collect(name: str, check: AsyncIterator[Finding]) -> list[Finding]:
    found = []
    try:
        async for finding in check:
            found.append(finding)
    except ApiError as error:
        if error.status in (None, 401):
            raise
        found.append(
            Finding(name, Result.UNKNOWN, str(error).partition(": ")[2], "Have an administrator run this.")
        )
    return found

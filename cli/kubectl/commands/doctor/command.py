"""The flags of `kubectl gpu doctor`. It runs all checks at once, and one that fails to run stops no other."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict
from http import HTTPStatus
from typing import Annotated

import typer

from gpuyard.cli.kubectl.commands.doctor import (
    cluster,
    extended_resources,
    gpus,
    kueue,
    nodes,
    other_stacks,
    runtime_classes,
)
from gpuyard.cli.kubectl.commands.doctor.findings import Finding, Result
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.command import Selector, command, group
from gpuyard.cli.kubectl.shared.controller_client import find_controller_namespace
from gpuyard.cli.kubectl.shared.output import Cell, CommandResult, RedText, Table
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import CLUSTER_POLICY
from gpuyard.kube.versions import server_version

app = group()

_COLUMNS: dict[str, Cell] = {
    "CHECK": "check",
    "RESULT": lambda entry: RedText(entry["result"]) if entry["result"] is Result.FAILED else entry["result"],
    "FINDING": "message",
}


@command(app)
async def doctor(
    session: Session,
    only_kueue: Annotated[
        bool, typer.Option("--kueue", help="Check only that Kueue's quotas count gpuyard's DeviceClasses.")
    ] = False,
    kueue_config: Annotated[
        str, typer.Option(help="Read Kueue's configuration from this ConfigMap.", metavar="NAMESPACE/NAME")
    ] = "kueue-system/kueue-manager-config",
    selector: Selector = None,
) -> CommandResult:
    """Check that the cluster is set up for gpuyard, and say how to fix what is not.

    Run it before the install, with -n set to the namespace that you will install into, and again afterwards.
    The exit code is 3 if a check fails.
    """
    client = await session.client()
    checks = {} if only_kueue else await _general_checks(client, session.namespace, selector)
    checks["kueue"] = kueue.check_kueue(client, kueue_config, required=only_kueue)
    results = await asyncio.gather(*(_run_check(name, check) for name, check in checks.items()))
    findings = [finding for check_findings in results for finding in check_findings]

    entries = [asdict(finding) for finding in findings]
    # CSV has the fixes as a column. People get them below the table, where they can be copied.
    parts: list[str | Table] = [
        Table(entries, _COLUMNS | {"FIX": "fix"}, shown=False),
        Table(entries, _COLUMNS),
    ]
    for finding in findings:
        if finding.fix:
            parts += ["", *f"{finding.check}: {finding.fix}".splitlines()]
    failed = any(finding.result is Result.FAILED for finding in findings)
    return CommandResult({"findings": entries}, parts, found_problem=failed)


async def _general_checks(
    client: Client, namespace: str | None, selector: str | None
) -> dict[str, AsyncIterator[Finding]]:
    server = await server_version(client)
    policies = await if_allowed(client.list_or_none(CLUSTER_POLICY.path())) or []
    installed = any(policy.get("status", {}).get("namespace") for policy in policies)
    namespace = namespace or await find_controller_namespace(client)
    return {
        "kubernetes": cluster.check_versions(client, server),
        "gates": cluster.check_feature_gates(client, server),
        "nodes": nodes.check_nodes(client, selector, installed=installed),
        "gpus": gpus.check_gpus(client, selector),
        "pod-security": cluster.check_pod_security(client, namespace, installed=installed),
        "rivals": cluster.check_competing_plugins(client),
        other_stacks.CHECK: other_stacks.check_other_stacks(client, policies, selector),
        "toolkit": runtime_classes.check_runtime_classes(client, policies, selector),
        "gpuyard": cluster.check_policies(policies),
        extended_resources.CHECK: extended_resources.check_extended_resources(client, policies, selector),
    }


async def _run_check(name: str, check: AsyncIterator[Finding]) -> list[Finding]:
    findings = []
    try:
        async for finding in check:
            findings.append(finding)
    except ApiError as error:
        # With no connection or no valid credentials, every other check would fail in the same way.
        if error.status in (None, HTTPStatus.UNAUTHORIZED):
            raise
        findings.append(
            Finding(name, Result.UNKNOWN, error.server_message, "Have an administrator run this.")
        )
    return findings

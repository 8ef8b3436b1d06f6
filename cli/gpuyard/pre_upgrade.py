"""`gpuyard pre-upgrade`: the chart's hook that runs before a Helm upgrade."""

from typing import Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.gpuyard.api_connection import run_with_client
from gpuyard.cli.options import option


def pre_upgrade(
    namespace: Annotated[
        str, option("--namespace", "The namespace of the Helm release.", metavar="NAMESPACE")
    ],
    policy: Annotated[
        str | None, option("--policy", "The ClusterPolicy of the release, if it has one.", metavar="NAME")
    ] = None,
    changed_fields: Annotated[
        str,
        option(
            "--changed-fields", "The fields of the policy's spec that the upgrade changes.", metavar="JSON"
        ),
    ] = "[]",
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Prepare a Helm upgrade: apply the CRDs, and let Helm change fields that others have patched."""
    from pydantic import TypeAdapter, ValidationError

    from gpuyard.controller.helm.hooks import prepare_upgrade

    try:
        changed = TypeAdapter(list[list[str]]).validate_json(changed_fields)
    except ValidationError:
        example = '[["disruption", "paused"]]'
        raise typer.BadParameter(f"give a list such as {example}", param_hint="--changed-fields") from None
    run_with_client(
        kubeconfig, api_timeout, lambda client: prepare_upgrade(client, namespace, policy, changed)
    )
    print("The cluster is ready for the upgrade.")

"""`gpuyard teardown`: the chart's hook that runs before a Helm uninstall."""

from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.gpuyard.api_connection import run_with_client
from gpuyard.cli.options import option, seconds_option

if TYPE_CHECKING:
    from gpuyard.kube.client import Client


def teardown(
    timeout: Annotated[
        float, seconds_option("--timeout", "How long to wait for the controller to clean up.")
    ] = 240,
    job: Annotated[
        str | None,
        option(
            "--job", "Do nothing unless this Job was created as an uninstall hook.", metavar="NAMESPACE/NAME"
        ),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Delete every ClusterPolicy, and wait until what it made has gone. Refuse while pods have GPU claims."""
    from gpuyard.controller.helm.hooks import reason_not_an_uninstall, tear_down

    namespace, _, name = (job or "").partition("/")
    if job is not None and not (namespace and name):
        raise typer.BadParameter(f"{job!r:.80} is not NAMESPACE/NAME", param_hint="--job")

    async def uninstall(client: "Client") -> None:
        reason = await reason_not_an_uninstall(client, namespace, name) if job else None
        if reason:
            print(f"Nothing was removed: {reason}.")
        else:
            await tear_down(client, timeout)
            print("No policy is left.")

    run_with_client(kubeconfig, api_timeout, uninstall)

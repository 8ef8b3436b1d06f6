"""The commands behind the chart's hooks: `gpuyard crds`, `gpuyard pre-upgrade` and `gpuyard teardown`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.options import option, seconds_option

if TYPE_CHECKING:
    from gpuyard.kube.client import Client


def crds(
    apply: Annotated[
        bool, option("--apply", "Apply the CRDs to the cluster, and do not print them.")
    ] = False,
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Print gpuyard's CustomResourceDefinitions, or apply them."""
    from gpuyard.api.crds import definitions

    if apply:
        from gpuyard.controller.helm.hooks import apply_crds

        _run_with_client(kubeconfig, api_timeout, apply_crds)
        print(f"Applied {', '.join(definitions())}.")
    else:
        import yaml

        print(yaml.safe_dump_all(definitions().values(), sort_keys=False, width=110), end="")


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
    _run_with_client(
        kubeconfig, api_timeout, lambda client: prepare_upgrade(client, namespace, policy, changed)
    )
    print("The cluster is ready for the upgrade.")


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

    _run_with_client(kubeconfig, api_timeout, uninstall)


def _run_with_client(
    kubeconfig: str | None, timeout: float, action: Callable[["Client"], Awaitable[None]]
) -> None:
    import asyncio
    from contextlib import aclosing

    from gpuyard.kube.client import Client

    async def run() -> None:
        async with aclosing(await Client.connect(kubeconfig, timeout)) as client:
            await action(client)

    asyncio.run(run())

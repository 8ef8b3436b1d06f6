"""`gpuyard crds`, `gpuyard pre-upgrade` and `gpuyard teardown`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from gpuyard.cli import options
from gpuyard.cli.options import option, seconds_option

if TYPE_CHECKING:
    from gpuyard.kube.client import Client


def crds(
    apply: Annotated[bool, option("--apply", "Apply them to the cluster instead.")] = False,
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Print the CustomResourceDefinitions."""
    from gpuyard.api.crds import definitions

    if apply:
        from gpuyard.controller.helm.hooks import apply_crds

        _connected(kubeconfig, api_timeout, apply_crds)
        print(f"Applied {' and '.join(definitions())}.")
    else:
        import yaml

        print(yaml.safe_dump_all(definitions().values(), sort_keys=False, width=110), end="")


def pre_upgrade(
    namespace: Annotated[str, option("--namespace", "The namespace of the Helm release.")],
    policy: Annotated[
        str | None, option("--policy", "The ClusterPolicy of the release, if it has one.", metavar="NAME")
    ] = None,
    changed_fields: Annotated[
        str, option("--changed-fields", "The fields of its spec that the upgrade changes.", metavar="JSON")
    ] = "[]",
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Apply the CRDs, and give Helm back the patched fields that it is about to change."""
    from pydantic import TypeAdapter, ValidationError

    from gpuyard.controller.helm.hooks import prepare_upgrade

    try:
        changed = TypeAdapter(list[list[str]]).validate_json(changed_fields)
    except ValidationError:
        example = '[["disruption", "paused"]]'
        raise typer.BadParameter(f"give a list such as {example}", param_hint="--changed-fields") from None
    _connected(kubeconfig, api_timeout, lambda client: prepare_upgrade(client, namespace, policy, changed))
    print("The cluster is ready for the upgrade.")


def teardown(
    timeout: Annotated[float, seconds_option("--timeout", "How long to wait for the controller.")] = 240,
    job: Annotated[
        str | None,
        option("--job", "Act only if an uninstall has made this Job.", metavar="NAMESPACE/NAME"),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Delete every ClusterPolicy and wait until what it made has gone. Refuses while pods have claims."""
    from gpuyard.controller.helm.hooks import reason_not_an_uninstall, tear_down

    namespace, _, name = (job or "").partition("/")
    if job is not None and not (namespace and name):
        raise typer.BadParameter(f"{job!r:.80} is not NAMESPACE/NAME", param_hint="--job")

    async def act(client: "Client") -> None:
        if job and (why := await reason_not_an_uninstall(client, namespace, name)):
            print(f"Nothing was removed: {why}.")
        else:
            await tear_down(client, timeout)
            print("No policy is left.")

    _connected(kubeconfig, api_timeout, act)


def _connected(kubeconfig: str | None, timeout: float, act: Callable[["Client"], Awaitable[None]]) -> None:
    import asyncio
    from contextlib import aclosing

    from gpuyard.kube.client import Client

    async def run() -> None:
        async with aclosing(await Client.connect(kubeconfig, timeout)) as client:
            await act(client)

    asyncio.run(run())

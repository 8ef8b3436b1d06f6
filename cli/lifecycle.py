"""`gpuyard crds` and `gpuyard teardown`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

from gpuyard.cli import options
from gpuyard.cli.options import option, seconds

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
        from gpuyard.controller.hooks import apply_crds

        _connected(kubeconfig, api_timeout, apply_crds)
        print(f"Applied {' and '.join(definitions())}.")
    else:
        import yaml

        print(yaml.safe_dump_all(definitions().values(), sort_keys=False, width=110), end="")


def teardown(
    timeout: Annotated[float, seconds("--timeout", "How long to wait for the controller.")] = 240,
    kubeconfig: options.Kubeconfig = None,
    api_timeout: options.ApiTimeout = 10,
) -> None:
    """Delete every ClusterPolicy and wait until what it made has gone. Refuses while pods have claims."""
    from gpuyard.controller.hooks import tear_down

    _connected(kubeconfig, api_timeout, lambda client: tear_down(client, timeout))
    print("No policy is left.")


def _connected(kubeconfig: str | None, timeout: float, act: Callable[["Client"], Awaitable[None]]) -> None:
    import asyncio
    from contextlib import aclosing

    from gpuyard.kube.client import Client

    async def run() -> None:
        async with aclosing(await Client.connect(kubeconfig, timeout)) as client:
            await act(client)

    asyncio.run(run())

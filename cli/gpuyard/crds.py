"""`gpuyard crds`: prints the CustomResourceDefinitions, or applies them to a cluster."""

from typing import Annotated

from gpuyard.cli import options
from gpuyard.cli.gpuyard.api_connection import run_with_client
from gpuyard.cli.options import option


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

        run_with_client(kubeconfig, api_timeout, apply_crds)
        print(f"Applied {', '.join(definitions())}.")
    else:
        import yaml

        print(yaml.safe_dump_all(definitions().values(), sort_keys=False, width=110), end="")

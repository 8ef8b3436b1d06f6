"""Locates and renders the project's Helm chart."""

from e2e.sandbox import programs

CHART = programs.PROJECT / "charts/gpuyard"
NAMESPACE = "gpuyard"
WITH_HOOKS = "--api-versions=batch/v1/Job"
"""With this flag the chart renders its hooks, as it does for Helm, Flux and Argo CD."""


def render(*flags: str) -> str:
    """Return the output of `helm template` with these flags."""
    fixed = (f"--namespace={NAMESPACE}", "--kube-version=1.34.3")
    return programs.run("helm", "template", "gpuyard", CHART, *fixed, *flags)

"""The project's Helm chart."""

from e2e import programs

CHART = programs.PROJECT / "charts/gpuyard"
NAMESPACE = "gpuyard"


def render(*flags: str) -> str:
    fixed = (f"--namespace={NAMESPACE}", "--kube-version=1.34.3", "--no-hooks")
    return programs.run("helm", "template", "gpuyard", CHART, *fixed, *flags)

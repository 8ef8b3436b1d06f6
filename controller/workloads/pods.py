"""Names and settings that the pods which the controller creates share."""

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.controller.config import Installation

METRICS_PORT_NAME = "metrics"
AGENT_PORT = 9400
PRIVILEGED = {"privileged": True, "runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": True}
NO_ACCESS_ACCOUNT = "gpuyard-monitor"
"""The ServiceAccount of every pod that needs no access to the API server."""


def pull_secrets(spec: PolicySpec, installation: Installation) -> list[Json]:
    """Return a pod's `imagePullSecrets`: those of the chart, and then that of the policy."""
    names = list(installation.pull_secrets)
    if spec.pull_secret:
        names.append(spec.pull_secret.name)
    return [{"name": name} for name in dict.fromkeys(names)]


def escape_argument(argument: str) -> str:
    """Escape a container's argument, in which the kubelet would otherwise expand `$(NAME)`."""
    return argument.replace("$", "$$")

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.controller.config import Installation

METRICS_PORT_NAME, AGENT_PORT = "metrics", 9400

PRIVILEGED = {"privileged": True, "runAsUser": 0, "runAsGroup": 0, "readOnlyRootFilesystem": True}


def pull_secrets(spec: PolicySpec, installation: Installation) -> list[Json]:
    names = [*installation.pull_secrets, *([spec.pull_secret.name] if spec.pull_secret else [])]
    return [{"name": name} for name in dict.fromkeys(names)]


def escape_argument(argument: str) -> str:
    """The kubelet would expand $(NAME)."""
    return argument.replace("$", "$$")


NO_ACCESS_ACCOUNT = "gpuyard-monitor"

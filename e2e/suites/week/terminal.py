"""Runs commands as an engineer would type them, and records them with their output for the page."""

import shlex
from dataclasses import dataclass, field

import yaml

from e2e.sandbox.daemon import KUBECTL_GPU
from e2e.sandbox.manifests import custom_resource
from e2e.sandbox.waiting import NotYet, until

_CLUSTER_ROLES = {"on-call": ("gpuyard-on-call", "gpuyard-maintainer"), "tenant": ("gpuyard-tenant",)}


@dataclass(frozen=True)
class Command:
    line: str
    output: str


@dataclass(frozen=True)
class Section:
    text: str
    """A title on the first line, and then prose."""
    commands: list[Command] = field(default_factory=list)


class Terminal:
    def __init__(self, cluster):
        self._cluster = cluster
        self._kubeconfigs = {"admin": cluster.kubeconfig}
        self.sections = []

    def begin_section(self, text):
        self.sections.append(Section(text))

    def record(self, line, output):
        self.sections[-1].commands.append(Command(line, output.rstrip()))

    def create_users(self):
        """Create `on-call` and `tenant` with only the chart's roles. The tenant may view its namespace."""
        kubectl = self._cluster.kubectl
        for user, roles in _CLUSTER_ROLES.items():
            kubectl("create", "serviceaccount", user, "--namespace=gpuyard")
            for role in roles:
                subject = f"--serviceaccount=gpuyard:{user}"
                kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", subject)
            self._kubeconfigs[user] = self._cluster.write_kubeconfig(user, self._cluster.token(user))
        reader = ("--role=gpuyard-history-reader", "--serviceaccount=gpuyard:on-call")
        kubectl("create", "rolebinding", "history", "--namespace=gpuyard", *reader)
        viewer = ("--clusterrole=view", "--serviceaccount=gpuyard:tenant")
        kubectl("create", "rolebinding", "view", "--namespace=vision", *viewer)

    def run(self, line, code=0, user="on-call", accept=lambda _: True, record=True):
        """Repeat a `kubectl gpu` command until it exits with `code` and `accept` is true of its output."""
        arguments = shlex.split(line)[2:]
        output = ""

        def succeeds():
            nonlocal output
            done = self._cluster.space.call(KUBECTL_GPU, *arguments, KUBECONFIG=str(self._kubeconfigs[user]))
            assert "Traceback" not in done.stderr, done.stderr
            output = done.stderr + done.stdout
            if done.returncode != code or not accept(output):
                raise NotYet(f"{done.returncode}: {output}")
            return True

        until(line, succeeds, longest_pause=2)
        if record:
            self.record(line, output)
        return output

    def kubectl(self, line):
        """Run a plain kubectl command as the administrator."""
        output = self._cluster.kubectl(*shlex.split(line)[1:])
        self.record(line, output)
        return output

    def apply(self, file, kind, name, spec):
        """Show and apply one of gpuyard's resources, as if it were in `file`."""
        body = custom_resource(kind, name, spec)
        text = yaml.safe_dump(body, sort_keys=False, default_flow_style=None, width=200)
        self.record(f"cat {file}", text)
        self.record(f"kubectl apply -f {file}", self._cluster.kubectl("apply", "--filename=-", input=text))

"""Runs a real control plane, to which nodes can be added. Closing it leaves nothing on the machine."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import trustme

from e2e.sandbox import audit, chart, programs
from e2e.sandbox.kubeapi import CLASSES, KubeApi
from e2e.sandbox.nodes import (
    CONTROL_PLANE_ADDRESS,
    SERVICE_ADDRESS,
    BareNode,
    KubeletNode,
    Node,
    remove_cgroups,
)
from e2e.sandbox.processes import (
    IsolatedProcessSpace,
    Process,
    ProcessSpace,
    free_ports,
    kill_recorded_processes,
    why_no_namespaces,
)
from e2e.sandbox.programs import GO_RUNTIME_LIMITS
from e2e.sandbox.waiting import until
from gpuyard.allocator import device_classes
from gpuyard.api.errors import GpuyardError
from gpuyard.kube.conditions import is_condition_true
from gpuyard.vendors.registry import VENDORS

MAX_KUBELETS = 8
DRA_GATES = ("DRAPartitionableDevices", "DRAConsumableCapacity", "DRAExtendedResource", "DRADeviceTaints")
"""The optional feature gates that gpuyard makes use of."""

# The node-lifecycle controller is left out: a bare node sends no heartbeat, and must stay Ready all the same.
_CONTROLLERS = (
    "serviceaccount-controller",
    "serviceaccount-token-controller",
    "root-ca-certificate-publisher-controller",
    "clusterrole-aggregation-controller",
    "namespace-controller",
    "garbage-collector-controller",
    "pod-garbage-collector-controller",
    "ttl-after-finished-controller",
    "disruption-controller",
    "daemonset-controller",
    "deployment-controller",
    "replicaset-controller",
    "job-controller",
    "resourceclaim-controller",
    "device-taint-eviction-controller",
    "persistentvolume-binder-controller",
    "persistentvolumeclaim-protection-controller",
)

_ACCOUNT_TEMPLATES = ("accounts", "metrics-access", "mps-access", "priority-quota")

# This is GKE's rule: a pod of a system priority class needs a ResourceQuota for it in its namespace.
_SYSTEM_CLASSES = {
    "scopeName": "PriorityClass",
    "operator": "In",
    "values": ["system-node-critical", "system-cluster-critical"],
}
_QUOTA_RULE = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "ResourceQuotaConfiguration",
    "limitedResources": [{"resource": "pods", "matchScopes": [_SYSTEM_CLASSES]}],
}
_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [{"name": "ResourceQuota", "configuration": _QUOTA_RULE}],
}


class Cluster:
    """etcd, the API server, the scheduler and the controller manager.

    Without root the cluster runs on loopback, and its nodes can have no kubelet. Unless it is `blank`, it
    starts with the accounts, CRDs and DeviceClasses that an agent needs to run with no controller.
    """

    def __init__(self, *gates: str, dra: bool = True, blank: bool = False) -> None:
        programs.install()
        self.gates = f"--feature-gates={','.join((f'DynamicResourceAllocation={str(dra).lower()}', *gates))}"
        self._apis = "api/all=true" if dra else "resource.k8s.io/v1=false"
        # The folder is not under the project, because a socket's path may have only 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="gpuyard-", dir="/tmp"))
        self._kubelet_tokens = [secrets.token_hex(16) for _ in range(MAX_KUBELETS)]
        self._kubelets: list[KubeletNode] = []
        self._kept = False
        self.audit = audit.AuditLog(self.folder)
        try:
            self._start()
            if not blank:
                self._prepare_for_agents(dra=dra)
        except BaseException:
            remove(self.folder)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.api.close()
        if folder := os.environ.get("AUDIT_DIR"):
            requests = audit.AuditLog(self.folder).read_new()
            asked = sorted({(request.account, request.verb, request.resource) for request in requests})
            Path(folder, f"{self.folder.name}.json").write_text(json.dumps(asked))
        if not self._kept:
            remove(self.folder)

    def keep(self) -> None:
        """Leave the cluster running after this process has ended."""
        self._kept = True
        for space in (self.space, *(node.space for node in self._kubelets)):
            space.keep()

    def add_kubelet_node(self, *, root_elsewhere: bool = False) -> KubeletNode:
        if not isinstance(self.space, IsolatedProcessSpace):
            raise GpuyardError(why_no_namespaces())
        index = len(self._kubelets)
        kubeconfig = self.write_kubeconfig(f"node-{index}", self._kubelet_tokens[index])
        node = KubeletNode(self.space, self.api, index, kubeconfig, self.gates, root_elsewhere=root_elsewhere)
        self._kubelets.append(node)
        return node

    def add_bare_node(self, name: str, address: str = "127.0.0.1") -> BareNode:
        return BareNode(self.space, self.api, name, address)

    def add_node(self, bare_name: str) -> Node:
        """Add a node with a kubelet or, where this machine cannot run one, a bare node named `bare_name`."""
        return self.add_bare_node(bare_name) if why_no_namespaces() else self.add_kubelet_node()

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        flags = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'kubectl'}")
        return self.space.run("kubectl", *flags, *arguments, input=input)

    def wait_for_crds(self, *names_or_files: str) -> None:
        """Wait until the CRDs are established.

        `kubectl wait` will not do, since it fails at once on a new CRD whose conditions are still null.
        """

        def are_established() -> bool:
            found = json.loads(self.kubectl("get", "--output=json", *names_or_files))
            return all(is_condition_true(crd, "Established") for crd in found.get("items", [found]))

        until("the CRDs to be established", are_established)

    def helm(self, *arguments: str | Path) -> str:
        home = [f"HELM_{name}_HOME={self.folder / 'helm'}" for name in ("CACHE", "CONFIG", "DATA")]
        flags = (f"--kubeconfig={self.kubeconfig}", f"--namespace={chart.NAMESPACE}")
        return self.space.run(
            "env", *home, f"KUBECACHEDIR={self.folder / 'kubectl'}", "helm", *flags, *arguments
        )

    def install_chart(self, *flags: str | Path) -> str:
        return self.helm("install", "gpuyard", chart.CHART, "--create-namespace", *flags)

    def install_accounts(self) -> None:
        """Install the chart with no replica and no policy, for daemons that run as processes."""
        self.install_chart(
            "--set=controller.replicas=0", "--set=policy.create=false", "--disable-openapi-validation"
        )

    def token(self, account: str = "gpuyard-agent", bound_to: dict[str, str] | None = None) -> str:
        """Return a token of one of the chart's service accounts, bound to an object if one is given."""
        spec = {"expirationSeconds": 7 * 86400, "boundObjectRef": bound_to}
        path = f"/api/v1/namespaces/{chart.NAMESPACE}/serviceaccounts/{account}/token"
        return str(self.api.create(path, {"spec": spec})["status"]["token"])

    def node_token(self, node_name: str) -> str:
        """Return an agent's token that is bound to that Node, as for an agent that runs on its host."""
        return self.token(bound_to={"apiVersion": "v1", "kind": "Node", "name": node_name})

    def write_kubeconfig(self, name: str, token: str, server: str | None = None) -> Path:
        cluster = {"server": server or self.server, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": name}}],
        }
        # A running daemon may read the file at any time, so it is replaced in one step.
        path = self.folder / f"{name}.new"
        path.write_text(json.dumps(config))
        return path.rename(self.folder / f"{name}.kubeconfig")

    def start_scheduler(self) -> None:
        flags = self._component_flags()
        self.scheduler = self.space.start("scheduler", "kube-scheduler", *flags, env=GO_RUNTIME_LIMITS)

    def start_api_server(self) -> None:
        self.api_server: Process = self.space.start(
            "apiserver", "kube-apiserver", *self._api_server_flags, env=GO_RUNTIME_LIMITS
        )

        def ready() -> bool:
            if not self.api_server.running():
                raise GpuyardError(f"the API server exited: {self.api_server.log.read_text()[-2000:]}")
            return self.api.exists("/readyz")

        until("the API server", ready)

    def _start(self) -> None:
        self.space: ProcessSpace
        if why_no_namespaces():
            self.space = ProcessSpace(self.folder)
            address = "127.0.0.1"
            port, etcd, peer = free_ports(3)
        else:
            self.space = self._create_network()
            address = CONTROL_PLANE_ADDRESS
            port, etcd, peer = 443, 2379, 2380
        self.server = f"https://{address}:{port}"
        admin = self._write_credentials()
        self.api = KubeApi(self.space, self.server, self.ca_file, admin)
        self.kubeconfig = self.write_kubeconfig("admin", admin)
        etcd_url = f"http://127.0.0.1:{etcd}"
        self.space.start(
            "etcd",
            *("etcd", "--data-dir=etcd", "--unsafe-no-fsync", f"--listen-peer-urls=http://127.0.0.1:{peer}"),
            *(f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"),
            env=GO_RUNTIME_LIMITS,
        )
        (self.folder / "admission.json").write_text(json.dumps(_ADMISSION))
        self._api_server_flags = (
            self.gates,
            f"--etcd-servers={etcd_url}",
            f"--secure-port={port}",
            f"--bind-address={'127.0.0.1' if why_no_namespaces() else '0.0.0.0'}",
            f"--advertise-address={CONTROL_PLANE_ADDRESS}",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--service-account-key-file=signing.pem",
            "--service-account-signing-key-file=signing.pem",
            "--service-account-issuer=https://sandbox.invalid",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            f"--runtime-config={self._apis}",
            "--kubelet-preferred-address-types=InternalIP",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--admission-control-config-file=admission.json",
            *audit.flags(self.folder),
        )
        self.start_api_server()
        self.start_scheduler()
        self.space.start(
            "controllers",
            *("kube-controller-manager", *self._component_flags()),
            "--service-account-private-key-file=signing.pem",
            *(f"--root-ca-file={self.ca_file}", f"--controllers={','.join(_CONTROLLERS)}"),
            f"--flex-volume-plugin-dir={self.folder / 'volume-plugins'}",
            env=GO_RUNTIME_LIMITS,
        )
        self._let_kubelets_read_claims()
        default_account = "/api/v1/namespaces/default/serviceaccounts/default"
        until("the controller manager", lambda: self.api.exists(default_account))

    def _component_flags(self) -> tuple[str, ...]:
        return self.gates, f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"

    def _create_network(self) -> IsolatedProcessSpace:
        space = IsolatedProcessSpace(self.folder)
        space.ip(
            f"addr add {SERVICE_ADDRESS}/32 dev lo",
            "link add nodes type bridge",
            # Otherwise the bridge takes the lowest address of its ports, which changes as nodes join.
            "link set nodes address 02:00:00:00:00:01",
            f"addr add {CONTROL_PLANE_ADDRESS}/24 dev nodes",
            "link set nodes up",
        )
        # This routes traffic between the pods of different nodes.
        space.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
        return space

    def _write_credentials(self) -> str:
        """Write the certificates and the static tokens, and return the administrator's token."""
        authority = trustme.CA()
        self.ca_file = self.folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        server = authority.issue_cert("127.0.0.1", CONTROL_PLANE_ADDRESS, SERVICE_ADDRESS)
        server.private_key_and_cert_chain_pem.write_to_path(self.folder / "server.pem")
        trustme.CA().private_key_pem.write_to_path(self.folder / "signing.pem")
        admin = secrets.token_hex(16)
        users = [
            f"{token},system:node:node-{n},{n},system:nodes" for n, token in enumerate(self._kubelet_tokens)
        ]
        (self.folder / "tokens.csv").write_text(
            "\n".join([f"{admin},admin,admin,system:masters", *users, ""])
        )
        return admin

    def _prepare_for_agents(self, *, dra: bool) -> None:
        self.kubectl("create", "namespace", chart.NAMESPACE)
        self.kubectl(
            "apply",
            "--server-side",
            "--validate=false",
            "--filename=-",
            input=chart.render(*(f"--show-only=templates/{name}.yaml" for name in _ACCOUNT_TEMPLATES)),
        )
        self.kubectl("apply", "--server-side", "--validate=false", f"--filename={chart.CHART}/crds")
        self.wait_for_crds(f"--filename={chart.CHART}/crds")
        for device_class in (
            (
                *device_classes.whole_gpu_classes(VENDORS),
                *device_classes.partition_and_vfio_classes(VENDORS, rebinding=True),
            )
            if dra
            else ()
        ):
            self.api.create(CLASSES, device_classes.manifest(device_class, extended=True))
        self.agent_kubeconfig = self.write_kubeconfig("agent", self.token())

    def _let_kubelets_read_claims(self) -> None:
        """Work around the Node authorizer, which can lag behind a claim that is made from a template.

        A kubelet that it refuses waits over a minute before it asks again.
        """
        rbac = "/apis/rbac.authorization.k8s.io/v1"
        metadata = {"name": "claim-reader"}
        rule = {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]}
        self.api.create(f"{rbac}/clusterroles", {"metadata": metadata, "rules": [rule]})
        binding = {
            "metadata": metadata,
            "roleRef": {"kind": "ClusterRole", **metadata},
            "subjects": [{"kind": "Group", "name": "system:nodes"}],
        }
        self.api.create(f"{rbac}/clusterrolebindings", binding)


@contextmanager
def cluster_with_accounts(*gates: str) -> Iterator[Cluster]:
    """Start a cluster with these feature gates on, for a controller and agents that run as processes."""
    with Cluster(*(f"{gate}=true" for gate in gates), blank=True) as cluster:
        cluster.install_accounts()
        yield cluster


def remove(folder: Path) -> None:
    """Kill the processes of the cluster in `folder`, and delete its cgroups and files."""
    kill_recorded_processes(folder)
    remove_cgroups(folder)
    shutil.rmtree(folder)

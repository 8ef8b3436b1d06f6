"""A real control plane, to which nodes are added. Closing it leaves nothing behind."""

import json
import os
import secrets
import shutil
import tempfile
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
from gpuyard.api.errors import GpuyardError
from gpuyard.controller.clusterpolicy.components import builtin_device_classes
from gpuyard.controller.devices import device_classes
from gpuyard.kube.conditions import is_condition_true
from gpuyard.vendors.registry import VENDORS

MAX_KUBELETS = 8

# Not node-lifecycle: a node with no kubelet sends no heartbeat, and must not be given up for that.
_CONTROLLERS = [
    f"{name}-controller"
    for name in (
        *("serviceaccount", "serviceaccount-token", "root-ca-certificate-publisher"),
        *("clusterrole-aggregation", "namespace"),
        *("garbage-collector", "pod-garbage-collector", "ttl-after-finished", "disruption"),
        *("daemonset", "deployment", "replicaset", "job", "resourceclaim", "device-taint-eviction"),
        *("persistentvolume-binder", "persistentvolumeclaim-protection"),
    )
]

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
    """Without root it runs on loopback, and its nodes can have no kubelet.

    Unless it is `blank`, it has the accounts, CRDs and classes for an agent to run as a process.
    """

    def __init__(self, *gates: str, dra: bool = True, blank: bool = False) -> None:
        programs.install()
        self.gates = f"--feature-gates={','.join((f'DynamicResourceAllocation={str(dra).lower()}', *gates))}"
        self._apis = "api/all=true" if dra else "resource.k8s.io/v1=false"
        # Not under the project: socket paths are limited to 107 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="gpuyard-", dir="/tmp"))
        self._kubelet_tokens = [secrets.token_hex(16) for _ in range(MAX_KUBELETS)]
        self._kubelets: list[KubeletNode] = []
        self._kept = False
        self.audit = audit.AuditLog(self.folder)
        try:
            self._start()
            if not blank:
                self._admit_agents(dra=dra)
        except BaseException:
            remove(self.folder)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.api.close()
        if folder := os.environ.get("AUDIT_DIR"):
            asked = sorted({own[:3] for own in audit.AuditLog(self.folder).news()})
            Path(folder, f"{self.folder.name}.json").write_text(json.dumps(asked))
        if not self._kept:
            remove(self.folder)

    def keep(self) -> None:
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
        """One with a kubelet, or a bare one where this machine cannot run that."""
        return self.add_bare_node(bare_name) if why_no_namespaces() else self.add_kubelet_node()

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        flags = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'kubectl'}")
        return self.space.run("kubectl", *flags, *arguments, input=input)

    def wait_for_crds(self, *names_or_files: str) -> None:
        """`kubectl wait` fails at once if it sees a new CRD while its conditions are still null."""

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
        """The chart with no replica and no policy, for daemons that run as processes."""
        self.install_chart(
            "--set=controller.replicas=0", "--set=policy.create=false", "--disable-openapi-validation"
        )

    def token(self, account: str = "gpuyard-agent", bound_to: dict[str, str] | None = None) -> str:
        spec = {"expirationSeconds": 7 * 86400, "boundObjectRef": bound_to}
        path = f"/api/v1/namespaces/{chart.NAMESPACE}/serviceaccounts/{account}/token"
        return str(self.api.create(path, {"spec": spec})["status"]["token"])

    def write_kubeconfig(self, name: str, token: str, server: str | None = None) -> Path:
        cluster = {"server": server or self.server, "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": name}}],
        }
        (path := self.folder / f"{name}.new").write_text(json.dumps(config))
        return path.rename(self.folder / f"{name}.kubeconfig")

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
            self.space, address, (port, etcd, peer) = ProcessSpace(self.folder), "127.0.0.1", free_ports(3)
        else:
            self.space, address, (port, etcd, peer) = (
                self._network(),
                CONTROL_PLANE_ADDRESS,
                (443, 2379, 2380),
            )
        self.server = f"https://{address}:{port}"
        admin = self._write_credentials()
        self.api = KubeApi(self.space, self.server, self.authority, admin)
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
            *(self.gates, f"--etcd-servers={etcd_url}", f"--secure-port={port}"),
            f"--bind-address={'127.0.0.1' if why_no_namespaces() else '0.0.0.0'}",
            f"--advertise-address={CONTROL_PLANE_ADDRESS}",
            *(
                "--tls-cert-file=server.pem",
                "--tls-private-key-file=server.pem",
                "--token-auth-file=tokens.csv",
            ),
            *("--service-account-key-file=signing.pem", "--service-account-signing-key-file=signing.pem"),
            *("--service-account-issuer=https://sandbox.invalid", "--service-cluster-ip-range=10.96.0.0/24"),
            *audit.flags(self.folder),
            *("--authorization-mode=Node,RBAC", "--allow-privileged", f"--runtime-config={self._apis}"),
            *(
                "--kubelet-preferred-address-types=InternalIP",
                "--disable-admission-plugins=TaintNodesByCondition",
                "--admission-control-config-file=admission.json",
            ),
        )
        self.start_api_server()
        common = (self.gates, f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self.space.start("scheduler", "kube-scheduler", *common, env=GO_RUNTIME_LIMITS)
        self.space.start(
            "controllers",
            *("kube-controller-manager", *common, "--service-account-private-key-file=signing.pem"),
            *(f"--root-ca-file={self.authority}", f"--controllers={','.join(_CONTROLLERS)}"),
            f"--flex-volume-plugin-dir={self.folder / 'volume-plugins'}",
            env=GO_RUNTIME_LIMITS,
        )
        self._ease_the_kubelets()

    def _network(self) -> IsolatedProcessSpace:
        space = IsolatedProcessSpace(self.folder)
        space.ip(
            f"addr add {SERVICE_ADDRESS}/32 dev lo",
            "link add nodes type bridge",
            # Or the bridge would take the lowest address among its ports, and change as nodes join.
            "link set nodes address 02:00:00:00:00:01",
            f"addr add {CONTROL_PLANE_ADDRESS}/24 dev nodes",
            "link set nodes up",
        )
        space.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")  # Between the nodes' pods.
        return space

    def _write_credentials(self) -> str:
        authority, self.authority = trustme.CA(), self.folder / "ca.pem"
        authority.cert_pem.write_to_path(self.authority)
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

    def _admit_agents(self, *, dra: bool) -> None:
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
            self.api.create(CLASSES, builtin_device_classes.manifest(device_class, extended=True))
        self.agent_kubeconfig = self.write_kubeconfig("agent", self.token())

    def _ease_the_kubelets(self) -> None:
        # The Node authorizer can lag behind a claim made from a template, and a kubelet that it refuses
        # waits over a minute to ask again.
        rbac, metadata = "/apis/rbac.authorization.k8s.io/v1", {"name": "claim-reader"}
        rule = {"apiGroups": ["resource.k8s.io"], "resources": ["resourceclaims"], "verbs": ["get"]}
        self.api.create(f"{rbac}/clusterroles", {"metadata": metadata, "rules": [rule]})
        role, nodes = {"kind": "ClusterRole", **metadata}, {"kind": "Group", "name": "system:nodes"}
        self.api.create(
            f"{rbac}/clusterrolebindings", {"metadata": metadata, "roleRef": role, "subjects": [nodes]}
        )
        until(
            "the controller manager",
            lambda: self.api.exists("/api/v1/namespaces/default/serviceaccounts/default"),
        )


def remove(folder: Path) -> None:
    kill_recorded_processes(folder)
    remove_cgroups(folder)
    shutil.rmtree(folder)

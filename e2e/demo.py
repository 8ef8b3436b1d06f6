"""`make demo`: installs gpuyard on a throw-away cluster, and runs pods that get simulated GPUs."""

import shlex
import time
from pathlib import Path

from e2e.sandbox import product_image, programs
from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster, remove
from e2e.sandbox.controller import Controller
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.nodes import KubeletNode, Node
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError

GPUS = "h100:4,l4:1,flex170:2,b60:1"
SEED = "demo"
"""This seed gives a GPU the serial that examples/by-serial.yaml asks for."""

_PODS = ("nvidia-gpu", "intel-gpu", "by-serial")
_KEPT = programs.PROJECT / "build/demo"
_KUBECTL = programs.PROJECT / "build/kubectl"


def demo(*, keep: bool) -> None:
    began = time.monotonic()

    def step(title: str) -> None:
        print(f"\n== {title} ({time.monotonic() - began:.0f} s)", flush=True)

    if keep and _KEPT.exists():
        raise GpuyardError(f"a demo cluster is still in {_KEPT.resolve()}; remove it with `make down`")
    reason = why_no_namespaces()
    if not reason:
        step("Building the image")
        product_image.archive()
    step("Starting etcd, the API server, the scheduler and the controller manager")
    with Cluster(blank=True) as cluster:
        if reason:
            step(f"No container can run here: {reason}. The controller and the agent run as processes")
            node: Node = cluster.add_bare_node("node-0")
            cluster.api.patch("/api/v1/nodes/node-0/status", {"status": {"capacity": {"pods": "110"}}})
        else:
            step("Starting a node with containerd and a kubelet")
            node = cluster.add_kubelet_node()

        step(f"Simulating {GPUS} on it")
        host = node.folder / "host"
        programs.run(GPUYARD, "simulate", "create", host, "--gpus", GPUS, "--seed", SEED)
        print(programs.run(GPUYARD, "discover", "--host-root", host), end="")

        step("helm install, which brings the controller and a policy")
        agent = _install(cluster, node, host)
        until("both slices", lambda: len(cluster.api.slices(node.name)) == 2)
        columns = "NAME:.metadata.name,DRIVER:.spec.driver,DEVICES:.spec.devices[*].name"
        print(cluster.kubectl("get", "resourceslices", "-o", f"custom-columns={columns}"), end="")
        print(cluster.kubectl("get", "gpupolicy"), end="")

        cluster.kubectl("apply", *(f"--filename={programs.PROJECT}/examples/{name}.yaml" for name in _PODS))
        for name in _PODS:
            step(f"The pod in examples/{name}.yaml")
            _show(cluster, agent, name)

        if keep:
            step("The cluster stays up")
            _keep(cluster, host)
        else:
            step("Removing the cluster; `make demo KEEP=1` leaves it up")


def down() -> None:
    """Remove the cluster that `make demo KEEP=1` has left."""
    if _KEPT.exists():
        remove(_KEPT.resolve())
    print("Removed the demo cluster." if _KEPT.is_symlink() else "No demo cluster is up.")
    _KEPT.unlink(missing_ok=True)
    _KUBECTL.unlink(missing_ok=True)


def device_listing(cluster: Cluster, pod: str) -> str:
    """Return the device nodes that an example's pod prints. Its `sort` makes them one write to the log."""
    until(f"{pod} to run", lambda: cluster.api.get(pod)["status"]["phase"] == "Running")
    return until(f"{pod} to list its devices", lambda: cluster.api.send("GET", f"{pod}/log").text)


def _install(cluster: Cluster, node: Node, host: Path) -> Agent | None:
    """Install the chart. Where no pod can run, start the daemons as processes and return the agent."""
    if isinstance(node, KubeletNode):
        node.ctr("images", "import", product_image.archive())
        cluster.install_chart(f"--set=agent.hostRoot={host}")
        cluster.kubectl("wait", "--for=condition=Ready", "gpupolicy/default", "--timeout=120s")
        print(cluster.kubectl("get", "pods", "--namespace=gpuyard"), end="")
        return None
    cluster.install_chart("--set=controller.replicas=0")
    Controller(cluster).logged("made", kind="DeviceClass")
    token = cluster.node_token(node.name)
    return Agent(node, host, cluster.write_kubeconfig("agent", token))


def _show(cluster: Cluster, agent: Agent | None, name: str) -> None:
    api = cluster.api
    pod = f"{pods('default')}/{name}"
    until(f"{name} to be scheduled", lambda: api.get(pod)["spec"].get("nodeName"))
    claim = api.get(
        f"{claims('default')}/{api.get(pod)['status']['resourceClaimStatuses'][0]['resourceClaimName']}"
    )
    result = claim["status"]["allocation"]["devices"]["results"][0]
    devices = {
        d["name"]: d["attributes"] for item in api.slices(result["pool"]) for d in item["spec"]["devices"]
    }
    model, serial = (devices[result["device"]][f"gpuyard.dev/{key}"]["string"] for key in ("model", "serial"))
    print(f"It got {result['device']}: {model}, {f'serial {serial}' if serial else 'no serial'}")
    if not agent:
        print(device_listing(cluster, pod), end="")
    else:
        answer = agent.plugin(result["driver"]).prepare(claim["metadata"])[claim["metadata"]["uid"]]
        if answer.error:
            raise GpuyardError(answer.error)
        print(f"Called in the kubelet's place, the agent prepared {answer.devices[0].cdi_device_ids[0]}")


def _keep(cluster: Cluster, host: Path) -> None:
    cluster.keep()
    _KEPT.unlink(missing_ok=True)
    _KEPT.symlink_to(cluster.folder)
    # These are environment variables because kubectl takes no flag before a plugin's name.
    kubectl = [
        "env",
        f"KUBECONFIG={cluster.kubeconfig}",
        f"KUBECACHEDIR={cluster.folder}/kubectl",
        str(programs.find("kubectl")),
    ]
    _KUBECTL.write_text(
        f'#!/bin/sh\nPATH={shlex.quote(str(GPUYARD.parent))}:"$PATH"\n'
        f'exec {cluster.space.shell_prefix()}{shlex.join(kubectl)} "$@"\n'
    )
    _KUBECTL.chmod(0o755)
    print(
        f"""Try these:
  build/kubectl get gpupolicy,pgpu,pods,resourceclaims,resourceslices
  build/kubectl apply -f examples/linked-pair.yaml
  .venv/bin/gpuyard simulate fault {host} --gpu 0000:5e:00.0 lost
  build/kubectl gpu node node-0
  build/kubectl get events --field-selector source=gpuyard-agent
  build/kubectl label node node-0 gpuyard.dev/mode=dp
Remove it with `make down`."""
    )

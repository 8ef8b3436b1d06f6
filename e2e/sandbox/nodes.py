"""The sandbox's nodes. A node has either a real kubelet and containerd, or only a Node object and folders."""

import json
import re
import shlex
import signal
from contextlib import suppress
from pathlib import Path

from e2e.sandbox import images, programs
from e2e.sandbox.kubeapi import KubeApi
from e2e.sandbox.processes import IsolatedProcessSpace, ProcessSpace
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json

CONTROL_PLANE_ADDRESS = "10.200.0.1"
SERVICE_ADDRESS = "10.96.0.1"

# The kubelet sets these for the whole machine unless it finds them set, so it is shown copies.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


class Node:
    def __init__(self, space: ProcessSpace, name: str, folder: Path, address: str) -> None:
        self.space = space
        self.name = name
        self.folder = folder
        self.address = address
        self.kubelet_root = folder / "kubelet"
        self.device_plugin_dir = self.kubelet_root / "device-plugins"
        self.cdi_dir = folder / "cdi"
        self.kubelet_root.mkdir(parents=True)
        self.cdi_dir.mkdir()


class BareNode(Node):
    """A node with no kubelet. The scheduler can allocate on it, and a test makes the kubelet's calls."""

    def __init__(self, space: ProcessSpace, api: KubeApi, name: str, address: str) -> None:
        super().__init__(space, name, space.folder / name, address)
        status = {"addresses": [{"type": "InternalIP", "address": self.address}]}
        api.create("/api/v1/nodes", {"metadata": {"name": name}, "status": status})


class KubeletNode(Node):
    """A node with a kubelet and containerd, in namespaces of its own.

    Its `kubelet_root` is also mounted at /var/lib/kubelet, unless `root_elsewhere` lays it out as k0s does.
    """

    def __init__(
        self,
        control_plane: IsolatedProcessSpace,
        api: KubeApi,
        index: int,
        kubeconfig: Path,
        gates: str,
        *,
        root_elsewhere: bool = False,
    ) -> None:
        name = f"node-{index}"
        space = IsolatedProcessSpace(control_plane.folder / name)
        super().__init__(space, name, space.folder, f"10.200.0.{index + 2}")
        self._api = api
        self._pod_network = f"10.244.{index}.0/24"
        self._kubelet_flags = [gates, f"--kubeconfig={kubeconfig}", f"--hostname-override={name}"]
        if root_elsewhere:
            self._kubelet_flags.append(f"--root-dir={self.kubelet_root}")
            # This becomes /var/lib/kubelet, where a kubelet keeps its device plugins whatever its root is.
            self.device_plugin_dir = self.folder / "lib" / "device-plugins"
            self.device_plugin_dir.parent.mkdir()
        self._connect(control_plane, space)
        self._mount()
        self._set_up_containerd()
        self.start_kubelet()

    def start_kubelet(self) -> None:
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
            "volumePluginDir": str(self.folder / "volume-plugins"),
            # The kubelet must neither manage this machine's cgroups nor react to its swap and disks.
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "resolvConf": "",
            # Tests wait for a device plugin's resources to show on the Node.
            "nodeStatusUpdateFrequency": "1s",
            "nodeStatusReportFrequency": "5m",
            "evictionHard": dict.fromkeys(
                ("nodefs.available", "nodefs.inodesFree", "imagefs.available"), "0%"
            ),
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        (self.folder / "kubelet.json").write_text(json.dumps(config))
        flags = ("--config=kubelet.json", f"--node-ip={self.address}", *self._kubelet_flags)
        self.kubelet = self.space.start("kubelet", "kubelet", *flags, env=programs.GO_RUNTIME_LIMITS)
        until(f"{self.name} to be ready", self._is_ready)

    def reboot_with_kubelet_stopped(self) -> None:
        """Lose what a reboot loses: every container and the CDI specs. Call `start_kubelet` afterwards."""
        self.kubelet.stop(signal.SIGKILL)
        until("the containers to die", lambda: not self._kill_containers())
        for spec in self.cdi_dir.iterdir():
            spec.unlink()

    def restart_kubelet_in_boot(self, boot_id: str) -> None:
        """Have the Node show this boot ID in place of the real machine's. A kubelet reads it at its start."""
        self.kubelet.stop(signal.SIGKILL)
        copy = self.folder / "sysctl/boot_id"
        is_mounted = copy.exists()
        copy.write_text(f"{boot_id}\n")
        if not is_mounted:
            self.space.run("mount", "--bind", copy, "/proc/sys/kernel/random/boot_id")
        self.start_kubelet()
        path = f"/api/v1/nodes/{self.name}"
        until("the new boot ID", lambda: self._api.get(path)["status"]["nodeInfo"]["bootID"] == boot_id)

    def load_image(self, image: images.Image) -> None:
        self.ctr("images", "import", images.archive(image, self.folder))

    def ctr(self, *arguments: str | Path) -> str:
        return self.space.run("ctr", "--namespace=k8s.io", *arguments)

    def _kill_containers(self) -> list[str]:
        """Kill the containers, and return those that were alive.

        Call it until it returns none, since containerd may still be starting one that the kubelet asked for.
        """
        rows = map(str.split, self.ctr("tasks", "ls").splitlines()[1:])
        alive = [task for task, *_, state in rows if state != "STOPPED"]
        for task in alive:
            with suppress(GpuyardError):  # The container may have ended meanwhile.
                self.ctr("tasks", "kill", "--signal=KILL", task)
        return alive

    def _is_ready(self) -> bool:
        if not self.kubelet.running():
            raise GpuyardError(f"the kubelet exited: {self.kubelet.log.read_text()[-2000:]}")
        conditions = self._api.get(f"/api/v1/nodes/{self.name}")["status"].get("conditions", [])
        return any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)

    def _connect(self, control_plane: IsolatedProcessSpace, space: IsolatedProcessSpace) -> None:
        # BusyBox cannot name a veth's peer. The kernel calls it veth0, which the move frees again.
        control_plane.ip(
            f"link add {self.name} type veth",
            f"link set veth0 netns {space.pid}",
            f"link set {self.name} master nodes up",
            f"route add {self._pod_network} via {self.address}",
        )
        space.ip(
            f"addr add {self.address}/24 dev veth0",
            "link set veth0 up",
            f"route add default via {CONTROL_PLANE_ADDRESS}",
        )

    def _mount(self) -> None:
        """Give the node its own /run, /var/log and /var/lib, so that even a mount point stays inside."""
        script = f"""
            mount -t tmpfs tmpfs /run
            mkdir log scratch sysctl
            mount --bind log /var/log
            mount -t tmpfs tmpfs scratch
            mkdir scratch/upper scratch/work
            mount -t overlay -o lowerdir=/var/lib,upperdir=scratch/upper,workdir=scratch/work overlay /var/lib
            mkdir -p /var/lib/kubelet /run/cdi
            mount --bind {shlex.quote(str(self.device_plugin_dir.parent))} /var/lib/kubelet
            mount --bind {shlex.quote(str(self.cdi_dir))} /run/cdi
        """
        for number, (name, value) in enumerate(_SYSCTLS.items()):
            script += f"echo {value} >sysctl/{number}; mount --bind sysctl/{number} /proc/sys/{name}\n"
        self.space.run("sh", "-ec", script + "mount --make-rshared /")

    def _set_up_containerd(self) -> None:
        ipam = {"type": "host-local", "subnet": self._pod_network, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge: Json = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": ipam}
        (self.folder / "cni").mkdir()
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        (self.folder / "cni/pods.conflist").write_text(json.dumps(network))
        (self.folder / "containerd.toml").write_text(
            f"""
            version = 2
            root = "{self.folder}/containerd"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{images.BUSYBOX.name}"
            enable_cdi = true
            cdi_spec_dirs = ["/run/cdi"]
            restrict_oom_score_adj = true
            cni = {{ bin_dir = "{programs.CONDA}/lib/cni", conf_dir = "{self.folder}/cni" }}
            """
        )
        self.start_containerd()
        self.load_image(images.BUSYBOX)

    def start_containerd(self) -> None:
        # Under nohup, containerd would inherit an ignored SIGHUP, and the agent could not restart it.
        command = ("env", "--default-signal=HUP", "containerd", "--config=containerd.toml")
        self.containerd = self.space.start("containerd", *command, env=programs.GO_RUNTIME_LIMITS)
        until("containerd", self._containerd_answers)

    def _containerd_answers(self) -> bool:
        with suppress(GpuyardError):
            return bool(self.ctr("version"))
        return False


def remove_cgroups(folder: Path) -> None:
    """Remove the cgroups of the nodes' dead containers. No namespace holds them, so they would stay."""
    logs = "".join(log.read_text(errors="replace") for log in folder.glob("*/logs/containerd.log"))
    containers = set(re.findall(r"\b[0-9a-f]{64}\b", logs))
    root = Path("/sys/fs/cgroup")
    for parent in (*root.glob("k8s.io"), *root.glob("*/k8s.io")) if containers else ():
        for group in (*(parent / name for name in containers), parent):
            with suppress(OSError):
                group.rmdir()

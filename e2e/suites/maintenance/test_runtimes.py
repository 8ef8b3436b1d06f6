"""The real containerd, checked and configured."""

from contextlib import contextmanager
from threading import Event, Thread

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.waiting import until
from e2e.suites.maintenance import images

CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
NODES = "/api/v1/nodes"
CONFIG = "/run/containerd.toml"
SOCKET = "/run/containerd/containerd.sock"


@contextmanager
def supervised(node):
    """As an init system would. Gives a list with an entry for each restart."""
    stop, restarts = Event(), []

    def watch():
        while not stop.wait(0.1):
            if not node.containerd.running():
                restarts.append(node.start_containerd())

    (thread := Thread(target=watch)).start()
    try:
        yield restarts
    finally:
        stop.set()
        thread.join()


@contextmanager
def without_cdi(node, *, first_line=""):
    """Gives the text of the node's file, and a list with an entry for each later restart."""
    config = node.folder / "containerd.toml"
    usual = config.read_text()
    config.write_text(first_line + usual.replace("enable_cdi = true", "enable_cdi = false  # Ours."))
    # Each node has its own /run, so the policy can name one path for both files.
    node.space.run("ln", "-sfn", config, CONFIG)

    def restart():
        restarts.clear()
        node.containerd.stop()
        until("containerd", lambda: restarts)
        restarts.clear()

    with supervised(node) as restarts:
        try:
            restart()
            yield config.read_text(), restarts
        finally:
            config.write_text(usual)
            restart()


def test_runtimes_are_restarted_only_when_asked_one_at_a_time_and_not_after_a_failure(site, kubelet_nodes):
    other, node = kubelet_nodes
    config, toolkit = node.folder / "containerd.toml", node.folder / "nvidia"
    node.load_image(images.TOOLKIT)
    (drop_in := other.folder / "drop-in.toml").write_text("version = 2")
    labels = {"gpuyard.dev/gpu.present": "true", "gpuyard.dev/intel.count": "1"}

    def label(wanted):
        site.api.patch(f"{NODES}/{other.name}", {"metadata": {"labels": wanted}})

    with (
        without_cdi(node) as (original, restarts),
        without_cdi(other, first_line='imports = ["drop-in.toml"]') as (other_original, other_restarts),
    ):
        site.begin("--host-root=/", disruption={"paused": True})
        rig = site.real(node, "l4", f"--runtime-socket={SOCKET}")
        site.callback(label, dict.fromkeys(labels))
        label(labels)
        site.wait_for("NodesCapable", "CDIDisabled", "set enable_cdi = true")

        drop_in.write_text('version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = false')
        place = {"toolkitDir": str(toolkit), "containerd": {"config": CONFIG}}
        wanted = {"configure": ["containerd", "crio", "docker"], "toolkitImage": images.TOOLKIT.name}
        site.change(runtime=wanted | place)
        site.wait_for("RuntimeReady", "RollingOut", f"{other.name} waits, as all maintenance is paused")
        assert (config.read_text(), restarts, other_restarts) == (original, [], [])

        site.change(disruption={"paused": False})
        site.wait_for("RuntimeReady", "NodeFailed", "drop-in.toml overrides it")
        assert ((other.folder / "containerd.toml").read_text(), other_restarts) == (other_original, [])
        assert (config.read_text(), restarts) == (original, [])

        label(dict.fromkeys(labels))
        site.wait_for("RuntimeReady", "Configured")
        assert ("# Ours." in config.read_text(), len(restarts), site.marks(rig)) == (True, 1, (False, []))
        rig.create_template_pod("job", runtimeClassName="nvidia")
        rig.wait_running("job")
        assert rig.gpu_nodes("job") == ["nvidia0"]
        assert [path.name for path in toolkit.glob("*/*.called")] == ["nvidia-container-runtime.called"]

        site.change(runtime={"nodeSelector": {"no": "node"}})
        site.wait_for("RuntimeReady", "Restoring", "these pods use its NVIDIA handlers: default/job")
        assert (len(restarts), site.living()) == (1, ["job"])
        site.api.delete(f"{POLICIES}/default")
        rig.delete_pod("job")
        until("the policy to go", lambda: not site.names(POLICIES))
        assert site.names(CLASSES) == []
        assert (config.read_text(), len(restarts), other_restarts) == (original, 2, [])


def test_a_wrong_kubelet_root_is_reported_with_the_value_to_set(site):
    site.begin()
    rig = site.node("l4")
    (process := rig.host.root / "proc/812").mkdir()
    (process / "comm").write_text("kubelet\n")
    (process / "cmdline").write_text("kubelet\0--root-dir=/var/lib/k0s/kubelet\0--v=1\0")
    rig.launch()
    site.wait_for("NodesCapable", "WrongKubeletRoot", "agent.kubeletRoot=/var/lib/k0s/kubelet")

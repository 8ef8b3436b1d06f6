"""The real containerd, checked and configured."""

from contextlib import contextmanager
from threading import Event, Thread

from e2e.waiting import settles, until
from tests.lifecycle import images

CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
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


def test_cdi_is_only_checked_until_asked_and_then_a_pod_starts_through_the_runtime_class(site, kubelet_nodes):
    node = kubelet_nodes[1]
    config, toolkit = node.folder / "containerd.toml", node.folder / "nvidia"
    usual = config.read_text()
    config.write_text(original := usual.replace("enable_cdi = true", "enable_cdi = false  # Ours."))
    node.load_image(images.TOOLKIT)
    with supervised(node) as restarts:
        try:
            node.containerd.stop()
            until("containerd", lambda: restarts)
            site.begin("--host-root=/")
            rig = site.real(node, "l4", f"--runtime-socket={SOCKET}")
            site.wait_for("NodesCapable", "CDIDisabled", "set enable_cdi = true")
            assert (config.read_text(), len(restarts)) == (original, 1)

            place = {"toolkitDir": str(toolkit), "containerd": {"config": str(config)}}
            wanted = {"configure": ["containerd", "crio", "docker"], "toolkitImage": images.TOOLKIT.name}
            site.change(runtime=wanted | place)
            until("the reload", lambda: len(restarts) == 2)
            site.wait_for("RuntimeReady", "Configured")
            assert "# Ours." in config.read_text()
            rig.create_template_pod("job", runtimeClassName="nvidia")
            rig.wait_running("job")
            assert rig.gpu_nodes("job") == ["nvidia0"]
            assert [path.name for path in toolkit.glob("*/*.called")] == ["nvidia-container-runtime.called"]

            rig.delete_pod("job")
            site.change(runtime={"configure": []})
            until("the classes to go", lambda: not site.names(CLASSES))
            until("the DaemonSets to go", lambda: "RuntimeReady" not in site.conditions())
            settles(lambda: (config.read_text(), len(restarts)), (original, 3))
        finally:
            config.write_text(usual)
            restarts.clear()
            node.containerd.stop()
            until("containerd", lambda: restarts)


def test_a_wrong_kubelet_root_is_reported_with_the_value_to_set(site):
    site.begin()
    rig = site.node("l4")
    (process := rig.host.root / "proc/812").mkdir()
    (process / "comm").write_text("kubelet\n")
    (process / "cmdline").write_text("kubelet\0--root-dir=/var/lib/k0s/kubelet\0--v=1\0")
    rig.launch()
    site.wait_for("NodesCapable", "WrongKubeletRoot", "agent.kubeletRoot=/var/lib/k0s/kubelet")

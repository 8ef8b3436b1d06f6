"""Edits of containerd's files, as the real program reads them with `config dump`. No daemon runs."""

import asyncio
import subprocess
import tomllib

import pytest

from e2e.sandbox import programs
from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime import reconciler
from gpuyard.kubeletplugin.containerruntime.base import DesiredConfig
from gpuyard.kubeletplugin.containerruntime.config_edit import leaves
from gpuyard.kubeletplugin.containerruntime.containerd import Containerd
from gpuyard.vendors.hardware.host import Host

CRI = 'plugins."io.containerd.grpc.v1.cri"'
PROGRAM = "/bin/true"
DESIRED = DesiredConfig({"nvidia": PROGRAM, "nvidia-cdi": PROGRAM})
RUNC = 'runtime_type = "io.containerd.runc.v2"'
SPEC = 'base_runtime_spec = "/etc/limits.json"'
SYSTEMD = f"[{CRI}.containerd.runtimes.runc]\n{RUNC}\n{SPEC}\noptions.SystemdCgroup = true\n"
FILES = {
    "only nvidia": f"""
        [{CRI}.containerd]
        default_runtime_name = "nvidia"
        [{CRI}.containerd.runtimes.nvidia]  # From the machine image.
        {RUNC}
        {SPEC}
        options = {{ SystemdCgroup = true, BinaryName = "/opt/bin/nvidia-runtime" }}
    """,
    "a handler beside the default": f"""
        {SYSTEMD}
        [{CRI}.containerd.runtimes.nvidia]
        {RUNC}
        pod_annotations = ["example.com/*"]  # For the batch system.
        [{CRI}.containerd.runtimes.nvidia.options]
        NoPivotRoot = true
    """,
    "inline tables": f"""
        [{CRI}]  # All on one line.
        containerd = {{ default_runtime_name = "crun", runtimes = {{ crun = {{ {RUNC}, {SPEC}, options = {{ BinaryName = "crun", SystemdCgroup = true }} }} }} }}
    """,  # noqa: E501
    "tables out of order": f"""
        [{CRI}.containerd.runtimes.runc.options]
        SystemdCgroup = true  # As the kubelet has it.
        [metrics]
        address = "127.0.0.1:1338"
        [{CRI}]
        sandbox_image = "registry.example/pause#1"
        [{CRI}.containerd.runtimes.runc]
        {RUNC}
        {SPEC}
    """,
    "kata as the default": f"""
        [{CRI}.containerd]
        default_runtime_name = "kata"
        runtimes.kata.runtime_type = "io.containerd.kata.v2"
        {SYSTEMD}
    """,
    "the deprecated default": f"""
        [{CRI}.containerd.default_runtime]
        {RUNC}
        {SPEC}
        options.SystemdCgroup = true
    """,
}


@pytest.fixture
def containerd(tmp_path, monkeypatch):
    programs.install()
    monkeypatch.setattr(reconciler, "STATE_FOLDER", str(tmp_path / "state"))
    monkeypatch.setattr(reconciler, "wait_until_running", lambda *_: asyncio.sleep(0))
    (tmp_path / "conf.d").mkdir()

    class Stopped(Containerd):
        main = tmp_path / "config.toml"
        restarts_made = 0

        def pid(self):
            return 42

        def reload(self):
            self.restarts_made += 1

        def _main_file(self):
            return str(self.main)

        def _run(self, *arguments):
            return subprocess.check_output([programs.find("containerd"), *arguments], text=True)

        def dump(self):
            return self._dump(str(self.main))

        def reconcile(self, desired):
            return asyncio.run(reconciler.RuntimeReconciler(self, 1).reconcile(desired))

    return Stopped(Host(tmp_path.parents[-1]), str(Stopped.main), str(tmp_path / "containerd.sock"))


def runtimes(dump):
    return dump["plugins"]["io.containerd.grpc.v1.cri"]["containerd"]["runtimes"]


def assert_handlers_are_like_the_default(dump):
    for name in DESIRED.handlers:
        handler = runtimes(dump)[name]
        assert handler["runtime_type"] == "io.containerd.runc.v2"
        assert handler["base_runtime_spec"] == "/etc/limits.json"
        assert handler["options"]["SystemdCgroup"] is True
        assert handler["options"]["BinaryName"] == PROGRAM


@pytest.mark.parametrize("name", FILES)
def test_handlers_copy_the_default_runtime_without_losing_a_setting(containerd, name):
    original = f"version = 2\n{FILES[name]}"
    containerd.main.write_text(original)
    before = dict(leaves(containerd.dump()))
    assert [containerd.reconcile(DESIRED) for _ in range(2)] == ["configured"] * 2
    dump = containerd.dump()
    after = dict(leaves(dump))
    assert_handlers_are_like_the_default(dump)
    changed = {key[-1] for key, value in before.items() if value and after.get(key) != value}
    assert changed == {"only nvidia": {"BinaryName"}, "the deprecated default": {"sandbox_mode"}}.get(
        name, set()
    )
    assert original.partition("  # ")[2].partition("\n")[0] in containerd.main.read_text()

    containerd.main.write_text(f"oom_score = -5\n{containerd.main.read_text()}")
    assert containerd.reconcile(None) == "restored"
    assert containerd.restarts_made == 2
    assert tomllib.loads(containerd.main.read_text()) == tomllib.loads(original) | {"oom_score": -5}


def test_an_import_that_overrides_the_edit_can_be_edited_instead(containerd, tmp_path):
    original = 'version = 2\nimports = ["conf.d/*.toml"]\n'
    containerd.main.write_text(original)
    drop_in = tmp_path / "conf.d/10-site.toml"
    drop_in.write_text(f"version = 2\n{SYSTEMD}")
    with pytest.raises(GpuyardError, match=f"{drop_in} overrides it"):
        containerd.reconcile(DESIRED)
    containerd.config = str(drop_in)
    assert containerd.reconcile(DESIRED) == "configured"
    assert containerd.restarts_made == 1
    assert containerd.main.read_text() == original
    assert_handlers_are_like_the_default(containerd.dump())


def test_a_drop_in_that_would_replace_the_main_files_section_is_not_written(containerd, tmp_path):
    containerd.main.write_text(
        f'version = 2\nimports = ["conf.d/*"]\n[{CRI}]\nsandbox_image = "mirror/pause"'
    )
    containerd.config = str(tmp_path / "conf.d/99-gpu.toml")
    with pytest.raises(GpuyardError, match="would drop sandbox_image"):
        containerd.reconcile(DESIRED)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["conf.d", "config.toml"]


def test_a_runtime_that_somebody_has_added_since_keeps_the_default_that_it_needs(containerd):
    containerd.reconcile(DESIRED)
    with containerd.main.open("a") as file:
        file.write(f'\n[{CRI}.containerd.runtimes.runsc]\nruntime_type = "io.containerd.runsc.v1"\n')
    containerd.reconcile(None)
    assert sorted(runtimes(containerd.dump())) == ["runc", "runsc"]

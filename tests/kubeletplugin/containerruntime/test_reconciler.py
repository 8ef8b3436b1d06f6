"""Edits of the runtimes' config files. The daemons are stand-ins that accept whatever they are given."""

import asyncio
import json
import shutil
import tomllib

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime import cri, reconciler
from gpuyard.kubeletplugin.containerruntime.base import ConfigNotLoaded, DesiredConfig
from gpuyard.kubeletplugin.containerruntime.containerd import Containerd
from gpuyard.kubeletplugin.containerruntime.crio import Crio, CrioHook
from gpuyard.kubeletplugin.containerruntime.docker import Docker
from gpuyard.vendors.hardware.host import Host
from tests.samples import SAMPLES

PROGRAM = "/toolkit/nvidia-container-runtime"
DESIRED = DesiredConfig({"nvidia": PROGRAM}, "nvidia", PROGRAM)
PLUGINS = {2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
CONTAINERD = """\
# Kept by hand.
version = {version}
imports = ["conf.d/*.toml"]

[plugins."{plugin}".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {{ SystemdCgroup = true }}  # As the kubelet has it.
"""
FILES = {
    Containerd: CONTAINERD.format(version=2, plugin=PLUGINS[2]),
    Docker: '{"log-driver":   "journald", "features": {"buildkit": true}}',
    Crio: None,
    CrioHook: None,
}


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    async def confirm_at_once(runtime, desired, _):
        await runtime.confirm_running(desired)

    monkeypatch.setattr(reconciler, "wait_until_running", confirm_at_once)
    for name in ("sys", "toolkit"):
        (tmp_path / name).mkdir()
    (tmp_path / PROGRAM[1:]).touch()

    def make(kind, content):
        class Daemon(kind):
            reloads = 0
            refusal = None
            failure = None

            def pid(self):
                return 42

            def validate(self, candidate, desired):
                if self.refusal:
                    raise GpuyardError(self.refusal)

            def reload(self):
                self.reloads += 1

            async def confirm_running(self, desired):
                if self.failure:
                    raise self.failure

            def reconcile(self, desired):
                return asyncio.run(reconciler.RuntimeReconciler(self, 1).reconcile(desired))

            def content(self):
                return self.path.read_bytes() if self.path.exists() else None

        runtime = Daemon(Host(tmp_path))
        runtime.path = runtime.host.path(runtime.config)
        runtime.path.parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            runtime.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return runtime

    return make


@pytest.mark.parametrize("version", PLUGINS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_an_edit_of_containerd_adds_only_a_handler_like_runc(daemon, version, encoding, newline):
    text = CONTAINERD.format(version=version, plugin=PLUGINS[version])
    original = text.replace("\n", newline).encode(encoding)
    runtime = daemon(Containerd, original)
    runtime.reconcile(DESIRED)
    assert all(
        comment in runtime.path.read_text() for comment in ("# Kept by hand.", "# As the kubelet has it.")
    )
    expected = tomllib.loads(text)
    section = expected["plugins"][PLUGINS[version]]
    section["enable_cdi"] = True
    section["containerd"]["default_runtime_name"] = "nvidia"
    section["containerd"]["runtimes"]["nvidia"] = {
        "runtime_type": "io.containerd.runc.v2",
        "options": {"SystemdCgroup": True, "BinaryName": PROGRAM},
    }
    assert tomllib.loads(runtime.path.read_text()) == expected
    runtime.reconcile(None)
    assert runtime.content() == original


class TestSeveralRuntimesOnOneNode:
    @pytest.fixture(autouse=True)
    def configure_twice(self, daemon, tmp_path):
        self.runtimes = [daemon(kind, content) for kind, content in FILES.items()]
        _, self.docker, self.crio, self.hook = self.runtimes
        self.originals = [runtime.content() for runtime in self.runtimes]
        crun = '[crio.runtime.runtimes.crun]\nmonitor_path = "/bin/conmon"'
        (tmp_path / "etc/crio/crio.conf").write_text(crun)
        self.statuses = [runtime.reconcile(DESIRED) for runtime in self.runtimes * 2]
        self.crio_section = tomllib.loads(self.crio.path.read_text())["crio"]["runtime"]

    def test_each_is_reloaded_once(self):
        assert self.statuses == ["configured"] * 8
        assert [runtime.reloads for runtime in self.runtimes] == [1] * 4

    def test_docker_keeps_its_other_settings(self):
        assert json.loads(self.docker.content()) == {
            "log-driver": "journald",
            "features": {"buildkit": True, "cdi": True},
            "runtimes": {"nvidia": {"path": PROGRAM, "args": []}},
            "default-runtime": "nvidia",
        }

    def test_cri_os_handler_copies_its_default_runtime(self):
        assert self.crio_section["runtimes"]["nvidia"] == {
            "monitor_path": "/bin/conmon",
            "runtime_path": PROGRAM,
            "runtime_type": "oci",
        }

    def test_the_hook_is_in_a_folder_that_cri_o_reads(self):
        assert self.hook.config == f"{self.crio_section['hooks_dir'][-1]}/oci-nvidia-hook.json"
        assert json.loads(self.hook.content())["hook"]["path"] == PROGRAM

    def test_each_is_restored_byte_for_byte(self, tmp_path):
        statuses = [runtime.reconcile(None) for runtime in self.runtimes * 2]
        assert statuses == ["restored"] * 4 + ["left alone"] * 4
        assert [runtime.content() for runtime in self.runtimes] == self.originals
        assert [runtime.reloads for runtime in self.runtimes] == [2] * 4
        assert not list(tmp_path.glob("var/lib/gpuyard/*"))


def test_what_somebody_has_changed_since_survives_the_removal(daemon):
    runtime = daemon(Docker, FILES[Docker])
    runtime.reconcile(DESIRED)
    runtime.path.write_text(
        json.dumps(json.loads(runtime.content()) | {"default-runtime": "kata", "debug": True})
    )
    runtime.reconcile(None)
    assert json.loads(runtime.content()) == json.loads(FILES[Docker]) | {
        "default-runtime": "kata",
        "debug": True,
    }


def test_a_handler_whose_program_is_missing_is_never_written(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    with pytest.raises(GpuyardError, match="/absent is not installed"):
        runtime.reconcile(DesiredConfig({"nvidia": "/absent"}))
    assert runtime.path.read_text() == FILES[Containerd]
    assert runtime.reloads == 0


def test_a_file_that_the_daemon_refuses_is_never_written(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.refusal = "unknown key"
    with pytest.raises(GpuyardError, match="unknown key"):
        runtime.reconcile(DESIRED)
    assert runtime.path.read_text() == FILES[Containerd]
    assert runtime.reloads == 0
    assert list(runtime.path.parent.iterdir()) == [runtime.path]


def test_an_edit_that_breaks_the_daemon_is_undone_without_another_try(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.failure = GpuyardError("it does not answer")
    for _ in range(2):
        with pytest.raises(GpuyardError, match="undone, since it does not answer"):
            runtime.reconcile(DESIRED)
    assert runtime.path.read_text() == FILES[Containerd]
    assert runtime.reloads == 2
    assert list(runtime.path.parent.iterdir()) == [runtime.path]


def test_an_edit_that_was_cut_short_is_still_undone(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.failure = RuntimeError("killed")
    with pytest.raises(RuntimeError):
        runtime.reconcile(DESIRED)
    runtime.failure = GpuyardError("it does not answer")
    with pytest.raises(GpuyardError, match="undone"):
        runtime.reconcile(DESIRED)
    assert runtime.path.read_text() == FILES[Containerd]


@pytest.mark.parametrize(
    ("kind", "content", "complaint"),
    [
        (Containerd, "[plugins.cri]\nx = 1", "is of version 1"),
        (Containerd, "version = ", "cannot be read"),
        (Containerd, "version = 2\nplugins = 3", "not a table"),
        (Containerd, "#" * (2**20 + 1), "larger than 1 MiB"),
        (Docker, "[" * 100_000, "32 levels deep"),
        (Docker, '{"features": []}', "not a table"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_edited_is_left_with_an_error(daemon, kind, content, complaint):
    runtime = daemon(kind, content)
    with pytest.raises(GpuyardError, match=complaint):
        runtime.reconcile(DESIRED)
    assert runtime.path.read_text() == content
    assert runtime.reloads == 0


def test_a_runtime_that_does_not_run_gets_no_file(tmp_path):
    (tmp_path / "sys").mkdir()
    each = [reconciler.RuntimeReconciler(kind(Host(tmp_path)), 1) for kind in (Containerd, Crio, Docker)]
    assert [asyncio.run(runtime.reconcile(DESIRED)) for runtime in each] == ["does not run here"] * 3
    assert list(tmp_path.iterdir()) == [tmp_path / "sys"]


def test_an_edit_of_the_first_release_is_undone(daemon, tmp_path):
    runtime = daemon(Docker, (SAMPLES / "node/daemon.json").read_bytes())
    folder = tmp_path / "var/lib/gpuyard"
    folder.mkdir(parents=True)
    shutil.copy(SAMPLES / "node/runtime-docker.json", folder)
    assert runtime.reconcile(None) == "restored"
    assert runtime.content() == FILES[Docker].encode()


@pytest.mark.parametrize(
    ("kind", "content", "foreign"),
    [
        (Containerd, b'# By Ren\xe9e.\nversion = 2\nroot = "/srv/donn\xe9es"\n', b'"/srv/donn\xe9es"'),
        (Containerd, b"version = 2\nplugins = { a = { b = 1 } }  # By Ren\xe9e.\n", b"# By Ren\xe9e."),
        (Docker, b'{"data-root": "/srv/donn\xe9es/\xc3\xa9"}', b'"/srv/donn\xe9es/\xc3\xa9"'),
    ],
    ids=range(3),
)
def test_bytes_that_are_not_utf_8_outlive_an_undone_edit(daemon, kind, content, foreign):
    runtime = daemon(kind, content)
    runtime.reconcile(DESIRED)
    assert foreign in runtime.content()
    assert runtime.content().count(b"\xe9") == content.count(b"\xe9")
    runtime.path.write_bytes(runtime.content() + b"\n")
    runtime.reconcile(None)
    assert foreign in runtime.content()
    assert b"nvidia" not in runtime.content()


@pytest.mark.parametrize(
    ("kind", "content", "complaint"),
    [
        (Containerd, "version = 2".encode("utf-16"), "config.toml cannot be read"),
        (Containerd, "version = 2".encode("utf-16") + b"\x00\xd8", "config.toml cannot be read"),
        (Docker, b'{"labels": ["\xe9", "\\udce9"]}', "daemon.json cannot be edited"),
        (Docker, b'{"features": {"a": true}, "features": {"b": true}}', "daemon.json .* 'features' twice"),
        (Docker, b'{"runtimes": {"nvidia": {"runtimeType": "io.containerd.kata.v2"}}}', "of another type"),
    ],
    ids=range(5),
)
def test_a_file_that_an_edit_would_garble_is_left_with_an_error(daemon, kind, content, complaint):
    runtime = daemon(kind, content)
    with pytest.raises(GpuyardError, match=complaint):
        runtime.reconcile(DESIRED)
    assert runtime.content() == content
    assert runtime.reloads == 0


def test_a_version_3_handler_copies_a_default_runtime_that_an_import_has(daemon):
    runtime = daemon(Containerd, 'version = 3\nimports = ["conf.d/*.toml"]')
    folder = runtime.path.with_name("conf.d")
    folder.mkdir()
    (folder / "site.toml").write_text(CONTAINERD.format(version=2, plugin=PLUGINS[2]))
    runtime.reconcile(DESIRED)
    handlers = tomllib.loads(runtime.path.read_text())["plugins"][PLUGINS[3]]["containerd"]["runtimes"]
    assert list(handlers) == ["nvidia"]
    assert handlers["nvidia"]["options"] == {"SystemdCgroup": True, "BinaryName": PROGRAM}


def test_a_handler_that_docker_or_cri_o_has_already_keeps_its_settings(daemon, tmp_path):
    present = {"path": "/usr/bin/nvidia-container-runtime", "runtimeArgs": ["--debug"]}
    docker, crio = daemon(Docker, json.dumps({"runtimes": {"nvidia": present}})), daemon(Crio, None)
    handler = '[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/other"\nallowed_annotations = ["a"]'
    later = crio.path.with_name("99-site.conf")
    later.write_text(handler)
    with pytest.raises(GpuyardError, match="has its own handler nvidia"):
        crio.reconcile(DESIRED)
    later.rename(later.with_name("10-site.conf"))
    assert [runtime.reconcile(DESIRED) for runtime in (docker, crio)] == ["configured"] * 2
    assert json.loads(docker.content())["runtimes"]["nvidia"] == present | {"path": PROGRAM, "args": []}
    written = tomllib.loads(crio.path.read_text())["crio"]["runtime"]["runtimes"]["nvidia"]
    assert written == {"runtime_path": PROGRAM, "runtime_type": "oci", "allowed_annotations": ["a"]}


def test_check_only_reports_a_needed_restart_without_making_it(daemon):
    runtime = daemon(Containerd, FILES[Containerd])

    def check():
        return asyncio.run(reconciler.RuntimeReconciler(runtime, 1, may_restart=False).reconcile(DESIRED))

    with pytest.raises(GpuyardError, match="waits for its turn"):
        check()
    assert runtime.path.read_text() == FILES[Containerd]
    assert runtime.reloads == 0
    runtime.reconcile(DESIRED)
    runtime.failure = GpuyardError("it does not answer")
    assert check() == "configured"
    runtime.failure = ConfigNotLoaded(runtime.config)
    with pytest.raises(GpuyardError, match="waits for its turn"):
        check()
    assert runtime.reloads == 1


def test_what_the_first_release_has_configured_is_not_restarted(daemon, tmp_path):
    docker = daemon(Docker, (SAMPLES / "node/daemon.json").read_bytes())
    folder = tmp_path / "var/lib/gpuyard"
    folder.mkdir(parents=True)
    shutil.copy(SAMPLES / "node/runtime-docker.json", folder)
    assert docker.reconcile(DESIRED) == "configured"
    assert docker.reloads == 0


def test_a_handler_that_lacks_only_empty_values_is_not_restarted(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.reconcile(DESIRED)
    runtime.path.write_text(
        runtime.path.read_text().replace("  options = ", 'runtime_root = ""\noptions = ', 1)
    )
    assert 'runtime_root = ""' in runtime.path.read_text()
    assert runtime.reconcile(DESIRED) == "configured"
    assert runtime.reloads == 1


@pytest.mark.parametrize("content", ["version = 3", 'disabled_plugins = ["cri"]'])
def test_a_containerd_that_has_cdi_on_by_itself_or_serves_no_kubelet_is_left(daemon, monkeypatch, content):
    monkeypatch.setattr(
        cri, "running_config", lambda _: asyncio.sleep(0, {"enableCDI": content == "version = 3"})
    )
    runtime = daemon(Containerd, content)
    runtime.reconcile(DesiredConfig())
    assert runtime.path.read_text() == content
    assert runtime.reloads == 0


def test_restoring_finds_a_daemon_whose_socket_the_policy_no_longer_names(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.socket_override = "/run/k8s/containerd.sock"
    runtime.reconcile(DESIRED)
    runtime.socket_override = None
    runtime.reconcile(None)
    assert runtime.socket == runtime.host.path("/run/k8s/containerd.sock")

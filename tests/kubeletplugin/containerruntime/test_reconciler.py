"""Edits of the runtimes' settings. Here their daemons are stand-ins that take what they are told."""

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
WANTED = DesiredConfig({"nvidia": PROGRAM}, "nvidia", PROGRAM)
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
    async def settle(runtime, wanted, _):
        await runtime.confirm_running(wanted)

    monkeypatch.setattr(reconciler, "wait_until_running", settle)
    for name in ("sys", "toolkit"):
        (tmp_path / name).mkdir()
    (tmp_path / PROGRAM[1:]).touch()

    def make(kind, content):
        class Daemon(kind):
            reloads, refusal, trouble = 0, None, None

            def pid(self):
                return 42

            def validate(self, candidate, wanted):
                if self.refusal:
                    raise GpuyardError(self.refusal)

            def reload(self):
                self.reloads += 1

            async def confirm_running(self, wanted):
                if self.trouble:
                    raise self.trouble

            def reconcile(self, wanted):
                return asyncio.run(reconciler.RuntimeReconciler(self, 1).reconcile(wanted))

            def content(self):
                return self.path.read_bytes() if self.path.exists() else None

        own = Daemon(Host(tmp_path))
        own.path = own.host.path(own.config)
        own.path.parent.mkdir(parents=True, exist_ok=True)
        if content is not None:
            own.path.write_bytes(content.encode() if isinstance(content, str) else content)
        return own

    return make


@pytest.mark.parametrize("version", PLUGINS)
@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_containerd_keeps_its_settings_and_comments_and_the_handler_is_like_runc(daemon, version, saved):
    text = CONTAINERD.format(version=version, plugin=PLUGINS[version])
    own = daemon(Containerd, original := text.replace("\n", saved[1]).encode(saved[0]))
    own.reconcile(WANTED)
    assert all(comment in own.path.read_text() for comment in ("# Kept by hand.", "# As the kubelet has it."))
    expected = tomllib.loads(text)
    (section := expected["plugins"][PLUGINS[version]])["enable_cdi"] = True
    section["containerd"]["default_runtime_name"] = "nvidia"
    section["containerd"]["runtimes"]["nvidia"] = {
        "runtime_type": "io.containerd.runc.v2",
        "options": {"SystemdCgroup": True, "BinaryName": PROGRAM},
    }
    assert tomllib.loads(own.path.read_text()) == expected
    own.reconcile(None)
    assert own.content() == original


def test_several_runtimes_on_one_node_are_each_reloaded_once_and_restored_byte_for_byte(daemon, tmp_path):
    each = _, docker, crio, hook = [daemon(*own) for own in FILES.items()]
    before = [own.content() for own in each]
    (tmp_path / "etc/crio/crio.conf").write_text('[crio.runtime.runtimes.crun]\nmonitor_path = "/bin/conmon"')
    assert [own.reconcile(WANTED) for own in each * 2] == ["configured"] * 8
    assert json.loads(docker.content()) == {
        "log-driver": "journald",
        "features": {"buildkit": True, "cdi": True},
        "runtimes": {"nvidia": {"path": PROGRAM, "args": []}},
        "default-runtime": "nvidia",
    }
    section = tomllib.loads(crio.path.read_text())["crio"]["runtime"]
    assert section["runtimes"]["nvidia"] == {
        "monitor_path": "/bin/conmon",
        "runtime_path": PROGRAM,
        "runtime_type": "oci",
    }
    assert hook.config.startswith(section["hooks_dir"][-1])
    assert json.loads(hook.content())["hook"]["path"] == PROGRAM
    assert [own.reconcile(None) for own in each * 2] == ["restored"] * 4 + ["left alone"] * 4
    assert [(own.content(), own.reloads) for own in each] == [(content, 2) for content in before]
    assert not list(tmp_path.glob("var/lib/gpuyard/*"))


def test_what_somebody_has_changed_since_survives_the_removal(daemon):
    own = daemon(Docker, FILES[Docker])
    own.reconcile(WANTED)
    own.path.write_text(json.dumps(json.loads(own.content()) | {"default-runtime": "kata", "debug": True}))
    own.reconcile(None)
    assert json.loads(own.content()) == json.loads(FILES[Docker]) | {"default-runtime": "kata", "debug": True}


def test_a_file_that_the_daemon_refuses_is_never_written_and_one_that_breaks_it_is_undone_once(daemon):
    own = daemon(Containerd, FILES[Containerd])
    with pytest.raises(GpuyardError, match="/absent is not installed"):
        own.reconcile(DesiredConfig({"nvidia": "/absent"}))
    own.refusal = "unknown key"
    with pytest.raises(GpuyardError, match="unknown key"):
        own.reconcile(WANTED)
    assert (own.path.read_text(), own.reloads) == (FILES[Containerd], 0)
    own.refusal, own.trouble = None, GpuyardError("it does not answer")
    for _ in range(2):
        with pytest.raises(GpuyardError, match="undone, since it does not answer"):
            own.reconcile(WANTED)
    assert (own.path.read_text(), own.reloads) == (FILES[Containerd], 2)
    assert list(own.path.parent.iterdir()) == [own.path]


def test_an_edit_that_was_cut_short_is_still_undone(daemon):
    own = daemon(Containerd, FILES[Containerd])
    own.trouble = RuntimeError("killed")
    with pytest.raises(RuntimeError):
        own.reconcile(WANTED)
    own.trouble = GpuyardError("it does not answer")
    with pytest.raises(GpuyardError, match="undone"):
        own.reconcile(WANTED)
    assert own.path.read_text() == FILES[Containerd]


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
def test_a_file_that_cannot_be_edited_is_named_and_left(daemon, kind, content, complaint):
    own = daemon(kind, content)
    with pytest.raises(GpuyardError, match=complaint):
        own.reconcile(WANTED)
    assert (own.path.read_text(), own.reloads) == (content, 0)


def test_a_runtime_that_does_not_run_gets_no_file(tmp_path):
    (tmp_path / "sys").mkdir()
    each = [reconciler.RuntimeReconciler(kind(Host(tmp_path)), 1) for kind in (Containerd, Crio, Docker)]
    assert [asyncio.run(own.reconcile(WANTED)) for own in each] == ["does not run here"] * 3
    assert list(tmp_path.iterdir()) == [tmp_path / "sys"]


def test_an_edit_of_the_first_release_is_undone(daemon, tmp_path):
    own = daemon(Docker, (SAMPLES / "node/daemon.json").read_bytes())
    (folder := tmp_path / "var/lib/gpuyard").mkdir(parents=True)
    shutil.copy(SAMPLES / "node/runtime-docker.json", folder)
    assert (own.reconcile(None), own.content()) == ("restored", FILES[Docker].encode())


@pytest.mark.parametrize(
    ("kind", "content", "foreign"),
    [
        (Containerd, b'# By Ren\xe9e.\nversion = 2\nroot = "/srv/donn\xe9es"\n', b'"/srv/donn\xe9es"'),
        (Containerd, b"version = 2\nplugins = { a = { b = 1 } }  # By Ren\xe9e.\n", b"# By Ren\xe9e."),
        (Docker, b'{"data-root": "/srv/donn\xe9es/\xc3\xa9"}', b'"/srv/donn\xe9es/\xc3\xa9"'),
    ],
    ids=range(3),
)
def test_bytes_that_are_not_utf_8_outlive_an_edit_and_its_undoing(daemon, kind, content, foreign):
    runtime = daemon(kind, content)
    runtime.reconcile(WANTED)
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
def test_a_file_that_an_edit_would_garble_is_named_and_left(daemon, kind, content, complaint):
    runtime = daemon(kind, content)
    with pytest.raises(GpuyardError, match=complaint):
        runtime.reconcile(WANTED)
    assert (runtime.content(), runtime.reloads) == (content, 0)


def test_a_version_3_handler_copies_a_default_runtime_that_an_import_has(daemon):
    runtime = daemon(Containerd, 'version = 3\nimports = ["conf.d/*.toml"]')
    (folder := runtime.path.with_name("conf.d")).mkdir()
    (folder / "site.toml").write_text(CONTAINERD.format(version=2, plugin=PLUGINS[2]))
    runtime.reconcile(WANTED)
    handlers = tomllib.loads(runtime.path.read_text())["plugins"][PLUGINS[3]]["containerd"]["runtimes"]
    assert list(handlers) == ["nvidia"]
    assert handlers["nvidia"]["options"] == {"SystemdCgroup": True, "BinaryName": PROGRAM}


def test_a_handler_that_docker_or_cri_o_has_already_keeps_its_settings(daemon, tmp_path):
    present = {"path": "/usr/bin/nvidia-container-runtime", "runtimeArgs": ["--debug"]}
    docker, crio = daemon(Docker, json.dumps({"runtimes": {"nvidia": present}})), daemon(Crio, None)
    handler = '[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/other"\nallowed_annotations = ["a"]'
    (later := crio.path.with_name("99-site.conf")).write_text(handler)
    with pytest.raises(GpuyardError, match="has its own handler nvidia"):
        crio.reconcile(WANTED)
    later.rename(later.with_name("10-site.conf"))
    assert [runtime.reconcile(WANTED) for runtime in (docker, crio)] == ["configured"] * 2
    assert json.loads(docker.content())["runtimes"]["nvidia"] == present | {"path": PROGRAM, "args": []}
    written = tomllib.loads(crio.path.read_text())["crio"]["runtime"]["runtimes"]["nvidia"]
    assert written == {"runtime_path": PROGRAM, "runtime_type": "oci", "allowed_annotations": ["a"]}


def test_a_check_restarts_nothing_but_sees_a_file_or_a_daemon_that_needs_it(daemon):
    runtime = daemon(Containerd, FILES[Containerd])

    def check():
        return asyncio.run(reconciler.RuntimeReconciler(runtime, 1, may_restart=False).reconcile(WANTED))

    with pytest.raises(GpuyardError, match="waits for its turn"):
        check()
    assert (runtime.path.read_text(), runtime.reloads) == (FILES[Containerd], 0)
    runtime.reconcile(WANTED)
    runtime.trouble = GpuyardError("it does not answer")
    assert check() == "configured"
    runtime.trouble = ConfigNotLoaded(runtime.config)
    with pytest.raises(GpuyardError, match="waits for its turn"):
        check()
    assert runtime.reloads == 1


def test_what_the_first_release_has_configured_is_not_restarted(daemon, tmp_path):
    docker = daemon(Docker, (SAMPLES / "node/daemon.json").read_bytes())
    (folder := tmp_path / "var/lib/gpuyard").mkdir(parents=True)
    shutil.copy(SAMPLES / "node/runtime-docker.json", folder)
    assert (docker.reconcile(WANTED), docker.reloads) == ("configured", 0)


def test_a_handler_that_lacks_only_empty_values_is_not_restarted(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.reconcile(WANTED)
    runtime.path.write_text(
        runtime.path.read_text().replace("  options = ", 'runtime_root = ""\noptions = ', 1)
    )
    assert 'runtime_root = ""' in runtime.path.read_text()
    assert (runtime.reconcile(WANTED), runtime.reloads) == ("configured", 1)


@pytest.mark.parametrize("content", ["version = 3", 'disabled_plugins = ["cri"]'])
def test_a_containerd_that_has_cdi_on_by_itself_or_serves_no_kubelet_is_left(daemon, monkeypatch, content):
    monkeypatch.setattr(
        cri, "running_config", lambda _: asyncio.sleep(0, {"enableCDI": content == "version = 3"})
    )
    runtime = daemon(Containerd, content)
    runtime.reconcile(DesiredConfig())
    assert (runtime.path.read_text(), runtime.reloads) == (content, 0)


def test_restoring_finds_a_daemon_whose_socket_the_policy_no_longer_names(daemon):
    runtime = daemon(Containerd, FILES[Containerd])
    runtime.socket_override = "/run/k8s/containerd.sock"
    runtime.reconcile(WANTED)
    runtime.socket_override = None
    runtime.reconcile(None)
    assert runtime.socket == runtime.host.path("/run/k8s/containerd.sock")

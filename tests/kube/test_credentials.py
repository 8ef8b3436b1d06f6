import asyncio
import json
from pathlib import Path

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.kubectl.shared.session import Session
from gpuyard.kube import credentials

EXEC_VERSION = "client.authentication.k8s.io/v1"
KUBECONFIG = """apiVersion: v1
kind: Config
current-context: main
clusters:
- name: main
  cluster: {server: "https://127.0.0.1:6443", certificate-authority: ca.pem}
users:
- name: me
  user: {token: hunter2}
contexts:
- name: main
  context: {cluster: main, user: me}
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "ca.pem").touch()

    def run(*contents):
        paths = [tmp_path / f"config-{n}" for n in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return asyncio.run(credentials.load(":".join(map(str, paths))))

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_kubeconfig_as_windows_saves_it_is_read(load, tmp_path, encoding):
    loaded = load(KUBECONFIG.replace("\n", "\r\n").encode(encoding))
    assert loaded.api_key["BearerToken"] == "Bearer hunter2"
    assert loaded.ssl_ca_cert == str(tmp_path / "ca.pem")


def test_among_several_kubeconfigs_the_first_wins_as_with_kubectl(load):
    assert load("", KUBECONFIG, KUBECONFIG.replace("6443", "1")).host == "https://127.0.0.1:6443"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (KUBECONFIG.replace("hunter2}", "hunter2"), "not valid YAML at line"),
        (KUBECONFIG.replace("- name: me", "- name: you"), "no user named 'me'"),
        (KUBECONFIG.replace("users:", "users:\n- {name: me}"), "two users .* same name"),
        (
            KUBECONFIG.replace("ca.pem", 'ca.pem, insecure-skip-tls-verify: "false"'),
            "verify .* without quotes",
        ),
        (KUBECONFIG.replace("ca.pem", "ca.pem, insecure-skip-tls-verify: true"), "both a certificate-auth"),
        (KUBECONFIG.replace("hunter2", "hunter2, as-groups: [a]"), "need a user in `as`"),
        (KUBECONFIG.replace("hunter2", "hunter2, as: me, as-groups: a"), "as-groups .* must be a list"),
        (KUBECONFIG.replace("hunter2", 'hunter2, as: "me\\r\\nX: y"'), "control character"),
        (KUBECONFIG.replace("token: hunter2", "auth-provider: {name: azure}"), "'azure' is not supported"),
        (f"{KUBECONFIG}---\n{KUBECONFIG}", "second YAML document at line 14"),
        (KUBECONFIG.replace("current-context: main", ""), "current-context"),
        (KUBECONFIG.replace("ca.pem", "absent.pem"), "absent.pem"),
        ("hunter2", "form of a kubeconfig"),
        ("[" * 100_000, "more than 32 deep"),
        ("#" * (5 * 2**20), "larger than 4 MiB"),
    ],
    ids=lambda value: value[-16:],
)
def test_a_bad_kubeconfig_is_refused_without_showing_its_token(load, content, message):
    with pytest.raises(GpuyardError, match=message) as caught:
        load(content)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("https://", "http://", "not an https:// URL"),
        ("https://", "https://me:hunter2@", "has a user, a query or a fragment"),
        (":6443", ":6443?token=hunter2", "has a user, a query or a fragment"),
        (":6443", ":6443#hunter2", "has a user, a query or a fragment"),
        ("certificate-authority: ca.pem", "insecure-skip-tls-verify: true", "turns verification off"),
        ("token: hunter2", "username: me, password: hunter2", "it has no token"),
        ("token: hunter2", "client-certificate: ca.pem", "it has no token"),
        (", user: me", "", "it has no token"),
        ("token: hunter2", "tokenFile: absent", "cannot use the kubeconfig"),
    ],
)
def test_a_hosts_kubeconfig_needs_verified_tls_and_a_credential(tmp_path, old, new, complaint):
    (tmp_path / "ca.pem").touch()
    (path := tmp_path / "config").write_text(KUBECONFIG)
    assert asyncio.run(credentials.load_strictly(str(path))).verify_ssl
    path.write_text(KUBECONFIG.replace(old, new))
    with pytest.raises(GpuyardError, match=complaint) as caught:
        asyncio.run(credentials.load_strictly(str(path)))
    assert "hunter2" not in str(caught.value)


def with_user(user):
    return KUBECONFIG.replace("{token: hunter2}", json.dumps(user))


@pytest.mark.parametrize("content", [f"{KUBECONFIG}---\n", f"---\n{KUBECONFIG}---\n# The end.\n"])
def test_an_empty_yaml_document_is_passed_over(load, content):
    assert load(content).host == "https://127.0.0.1:6443"


def test_impersonation_has_a_header_for_each_value(load):
    extra = {"example.com/why": ["drill", "audit"]}
    user = {"token": "t", "as": "ana", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": extra}
    assert sorted(load(with_user(user)).impersonation) == [
        ("Impersonate-Extra-example.com%2Fwhy", "audit"),
        ("Impersonate-Extra-example.com%2Fwhy", "drill"),
        ("Impersonate-Group", "a"),
        ("Impersonate-Group", "b"),
        ("Impersonate-Uid", "7"),
        ("Impersonate-User", "ana"),
    ]


def test_the_credential_is_the_one_that_kubectl_would_send(load, tmp_path):
    (tmp_path / "token").write_text("from-file")
    plugin = {"command": "false", "apiVersion": EXEC_VERSION}
    assert (
        load(with_user({"token": "old", "tokenFile": "token"})).api_key["BearerToken"] == "Bearer from-file"
    )
    assert load(with_user({"token": "fixed", "exec": plugin})).api_key["BearerToken"] == "Bearer fixed"
    assert not load(KUBECONFIG.replace("https://", "http://")).api_key


def test_in_a_pod_the_plugin_prefers_the_home_kubeconfig_as_kubectl_does(tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(KUBECONFIG.replace("user: me}", "user: me, namespace: media}"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert Session(None, None, 1).effective_namespace() == "media"


@pytest.fixture
def plugin(tmp_path):
    """Gives a kubeconfig whose plugin lies beside it, and runs the given shell script."""

    def write(script, **fields):
        (tmp_path / "login").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "login").chmod(0o755)
        return with_user({"exec": {"command": "./login", "apiVersion": EXEC_VERSION, **fields}})

    return write


def prints(**status):
    return f"echo '{json.dumps({'apiVersion': EXEC_VERSION, 'kind': 'ExecCredential', 'status': status})}'"


def test_an_exec_plugin_can_prompt(load, plugin, capfd):
    script = f'echo "Enter $CODE" >&2; {prints(token="fresh")}'
    loaded = load(plugin(script, interactiveMode="Never", env=[{"name": "CODE", "value": "WXYZ"}]))
    assert loaded.api_key["BearerToken"] == "Bearer fresh"
    assert capfd.readouterr().err == "Enter WXYZ\n"


def test_an_exec_plugin_is_told_of_the_cluster(load, plugin, tmp_path):
    (tmp_path / "ca.pem").write_text("CA")
    script = f'echo "$KUBERNETES_EXEC_INFO" > "$1"; {prints(token="fresh")}'
    load(plugin(script, provideClusterInfo=True, interactiveMode="Never", args=[str(tmp_path / "info")]))
    assert json.loads((tmp_path / "info").read_text())["spec"] == {
        "interactive": False,
        "cluster": {"server": "https://127.0.0.1:6443", "certificate-authority-data": "Q0E=", "config": None},
    }


def test_an_exec_plugin_can_give_a_certificate(load, plugin):
    loaded = load(plugin(prints(clientCertificateData="CERT", clientKeyData="KEY")))
    assert [Path(name).read_text() for name in (loaded.cert_file, loaded.key_file)] == ["CERT", "KEY"]


@pytest.mark.parametrize(
    ("script", "fields", "message", "shown"),
    [
        ("echo 'The SSO session has ended' >&2; exit 3", {}, "exit code 3", "The SSO session has ended\n"),
        ("echo hunter2", {}, "printed no .* ExecCredential", ""),
        (prints(clientKeyData="hunter2"), {}, "printed no .* ExecCredential", ""),
        (
            "",
            {"command": "./absent", "installHint": "Get it\nfrom IT."},
            "absent cannot be .* it from IT",
            "",
        ),
    ],
)
def test_a_failing_exec_plugin_stops_the_command(load, plugin, capfd, script, fields, message, shown):
    with pytest.raises(GpuyardError, match=message) as caught:
        load(plugin(script, **fields))
    assert "hunter2" not in str(caught.value)
    assert capfd.readouterr().err == shown

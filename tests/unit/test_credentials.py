import asyncio

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.kube import credentials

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
    assert (loaded.api_key["BearerToken"], loaded.ssl_ca_cert) == ("Bearer hunter2", str(tmp_path / "ca.pem"))


def test_among_several_kubeconfigs_the_first_wins_as_with_kubectl(load):
    assert load("", KUBECONFIG, KUBECONFIG.replace("6443", "1")).host == "https://127.0.0.1:6443"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (KUBECONFIG.replace("hunter2}", "hunter2"), "not valid YAML at line"),
        (KUBECONFIG.replace("  user: {", "  usr: {"), "Expected key user"),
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

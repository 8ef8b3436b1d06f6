"""Which proxy a URL gets. The expectations are the rules that Go documents for these variables."""

import os

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.proxies import from_environment


@pytest.fixture
def choose(monkeypatch):
    def run(url, **variables):
        monkeypatch.setattr(os, "environ", variables)
        proxy = from_environment(url)
        return proxy and proxy.name

    return run


@pytest.mark.parametrize(
    ("listed", "exempt", "proxied"),
    [
        ("10.96.0.0/12", "10.111.0.1:443", "10.112.0.1"),
        ("10.96.0.1/12", "[::ffff:10.96.7.7]", "10.96.example"),
        ("fd00::/108", "[fd00::1]:6443", "10.0.0.1"),
        ("fd00:0::1", "[fd00::1]", "[fd00::2]"),
        ("[fd00::1]:6443", "[fd00::1]:6443", "[fd00::1]"),
        ("10.0.0.1:443", "10.0.0.1", "10.0.0.1:6443"),
        ("0.0.1", "localhost", "10.0.0.1"),
        ("Example.COM", "EXAMPLE.com", "badexample.com"),
        ("example.com:8443", "api.example.com:8443", "api.example.com"),
        (".svc", "kubernetes.default.svc", "svc"),
        ("*.example.com", "a.b.example.com", "example.com"),
        ("10.0.0.0/99, :80,,\r\n 192.168.0.0/16 ", "192.168.1.1", "10.0.0.1"),
        ("", "127.0.0.53", "192.168.1.1"),
        ("", "[::1]", "localhost.example"),
    ],
)
@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
def test_no_proxy_exempts_ranges_addresses_and_domains(choose, variable, listed, exempt, proxied):
    variables = {"HTTPS_PROXY": "proxy:3128", variable: listed}
    found = [choose(f"https://{host}/path", **variables) for host in (exempt, proxied)]
    assert found == [None, "http://proxy:3128"]


def test_each_scheme_has_its_variable_preferably_in_capitals(choose):
    variables = {"HTTPS_PROXY": "HTTPS://me:hunter2@secure", "https_proxy": "other", "http_proxy": "plain"}
    assert choose("https://api", **variables) == "https://secure:443"
    assert choose("http://api", **variables) == "http://plain:80"
    assert choose("https://api", HTTP_PROXY="plain") is None
    assert choose("https://api", NO_PROXY="*", **variables) is None


UNUSABLE = [
    "socks5://me:hunter2@proxy",
    "http://me:hunter2/x@proxy",
    "http://hunter2:1#x@proxy",
    "http://[hunter2",
]


@pytest.mark.parametrize("proxy", UNUSABLE)
def test_an_unusable_proxy_is_refused_without_its_password(choose, proxy):
    with pytest.raises(GpuyardError, match="HTTPS_PROXY") as caught:
        choose("https://api", HTTPS_PROXY=proxy)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("proxy", UNUSABLE)
def test_an_unusable_proxy_does_not_affect_an_exempt_host(choose, proxy):
    assert choose("https://api", HTTPS_PROXY=proxy, NO_PROXY="api") is None

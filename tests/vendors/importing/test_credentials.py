"""Text that may hold a credential is recognized, and ordinary configuration is not mistaken for it."""

import pytest

from gpuyard.vendors.importing.credentials import holds_credential
from tests.support.operator_settings import MIG_CONFIG, time_slicing


@pytest.mark.parametrize(
    "text",
    [
        "baseurl=https://reader:hunter2@mirror.example/el9",
        "deb https://t0ken@mirror.example/ubuntu jammy main",
        "reader:hunter2@proxy.example:3128",
        "proxy_password = hunter2",
        "machine mirror.example login reader password hunter2",
        "baseurl=https://mirror.example/el9?sig=abc",
        "baseurl=https://mirror.example/a1b2c3d4e5f6a7b8c9/el9",
        "-----BEGIN RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_is_recognized(text):
    assert holds_credential(f"[mirror]\n{text}\n")


@pytest.mark.parametrize(
    "text",
    [
        "baseurl=https://mirror.example:8443/rhel/$releasever/x86_64\ngpgkey=file:///etc/pki/key",
        "NVreg_EnableGpuFirmware=0",
        "driver:580@sha256:" + "0" * 64,
        MIG_CONFIG,
        time_slicing(4),
    ],
)
def test_ordinary_configuration_is_not(text):
    assert not holds_credential(text)

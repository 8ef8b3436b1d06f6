"""Which GPUs the annotation that requests a validation names."""

import pytest

from gpuyard.domain.validation_request import requested_gpus


@pytest.mark.parametrize(
    ("value", "addresses"),
    [
        ("2026-12-31", ()),
        ("x gpus=3B:00.0, 0000:3b:00.0,0000:18:00.0", ("0000:3b:00.0", "0000:18:00.0")),
        ("x gpus=' || true", ()),
    ],
)
def test_only_pci_addresses_are_read(value, addresses):
    assert requested_gpus(value) == addresses

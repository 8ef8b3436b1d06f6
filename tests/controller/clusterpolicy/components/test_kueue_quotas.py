"""How GPUs are counted and divided among Kueue's queues."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from e2e.sandbox.names import NVIDIA, NVIDIA_GPU
from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.controller.clusterpolicy.components import (
    kueue_quotas,
)
from tests.controller.clusterpolicy.builders import node, snapshot


@pytest.mark.parametrize("gate", [True, False])
def test_a_device_plugins_gpus_count_for_the_class_that_kueue_charges_them_to(gate):
    mapped = KueueConfig({NVIDIA: "gpus"})
    seen = snapshot(nodes=node("a", **{NVIDIA_GPU: 4}), kueue_config=mapped, extended_resources=gate)
    assert kueue_quotas.gpu_quotas(seen).totals == {"gpus" if gate else NVIDIA_GPU: 4}


@given(st.integers(0, 10**15), st.integers(1, 32))
def test_a_total_is_divided_as_evenly_as_possible_with_the_remainder_first(total, count):
    shares = [kueue_quotas.share(total, position, count) for position in range(count)]
    assert sum(shares) == total
    assert shares[0] - shares[-1] <= 1
    assert shares == sorted(shares, reverse=True)

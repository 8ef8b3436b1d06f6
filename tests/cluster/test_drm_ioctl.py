"""Needs no cluster, but the kernel's headers come with the cluster's programs."""

import json
import os
import subprocess

import pytest

from e2e.daemon import GPUYARD
from tests.drm import compile_driver


@pytest.fixture(scope="module")
def drm_driver(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("drm"))


@pytest.mark.parametrize(("region_mib", "memory"), [(7124, (14248, "driver")), (0, (None, None))])
def test_the_memory_query_agrees_with_the_kernels_headers(simulate, drm_driver, region_mib, memory):
    host = simulate("flex170,b60")
    for node in host.root.glob("dev/dri/[cr]*"):  # A real node with no driver behind it cannot be opened.
        node.unlink()
        node.touch()
    env = os.environ | {"LD_PRELOAD": str(drm_driver), "REGION_MIB": str(region_mib)}
    shown = subprocess.check_output([GPUYARD, "discover", "--host-root", host.root, "-o", "json"], env=env)
    assert [(gpu["memoryMiB"], gpu["memorySource"]) for gpu in json.loads(shown)["gpus"]] == [memory] * 2

"""A capture's MIG instances."""

import subprocess

import pytest

from e2e.sandbox.names import SLOTS
from gpuyard.api.errors import GpuyardError
from gpuyard.simulator import partitions, replay_capture
from gpuyard.simulator.nvidia import mig_profiles
from gpuyard.vendors.nvidia.hardware.capture.parser import parse_capture
from tests.vendors.nvidia.captures import capture, card, gpus_of, mig


@pytest.fixture
def path(tmp_path):
    """A capture of a GPU with two instances."""
    instances = mig((2, 0, 40192, {"multiprocessor": 42}), (3, 0, 19968, {"multiprocessor": 28}))
    path = tmp_path / "mig.xml"
    path.write_text(capture(card(instances)))
    return path


def test_the_table_lists_a_captures_instances(path, discover):
    table = discover("--nvidia-smi-xml", path, output="table").splitlines()
    assert [row.split()[:3] for row in table[2:4]] == [
        ["MIG", "3g.40gb", "40192"],
        ["MIG", "2g.20gb", "19968"],
    ]


def test_the_json_lists_a_captures_instances(path, discover):
    assert discover("--nvidia-smi-xml", path)["gpus"][0]["partitions"] == [
        {"profile": "3g.40gb", "memoryMiB": 40192, "start": None, "uuid": None},
        {"profile": "2g.20gb", "memoryMiB": 19968, "start": None, "uuid": None},
    ]


def test_a_replay_has_the_same_devices_as_its_capture(path, tmp_path, discover):
    for source in (
        ["--nvidia-smi-xml", path],
        ["--host-root", replay_capture.create(tmp_path / "host", path).root],
    ):
        (item,) = discover(*source, output="slices")["items"]
        assert [device["name"] for device in item["spec"]["devices"]] == [
            "gpu-0000-41-00-0-mig-3g40gb-9-0-3",
            "gpu-0000-41-00-0-mig-2g20gb-14-4-5",
        ]


@pytest.mark.parametrize("with_copy_engines", [True, False])
@pytest.mark.parametrize(
    ("card_mib", "sizes", "names"),
    [
        (40960, mig_profiles.A100, "1g.5gb 1g.5gb+me 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb"),
        (81559, mig_profiles.H100, "1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb"),
    ],
    ids=["a100", "h100"],
)
def test_each_profile_is_recognized_by_its_resources(card_mib, sizes, names, with_copy_engines):
    found = []
    for size in sizes:
        multiprocessors, copy_engines, *_, flow_engines, mib = map(int, size.split())
        engines = {"multiprocessor": multiprocessors, "ofa": flow_engines}
        engines |= {"copy_engine": copy_engines} if with_copy_engines else {}
        (gpu,) = gpus_of(card(mig((1, 0, mib, engines)), memory=f"{card_mib} MiB"))
        found += [(partition.name, partition.profile.id) for partition in gpu.partitions]
    assert found == list(zip(names.split(), (19, 20, 15, 14, 9, 5, 0), strict=True))


def test_an_a30_has_four_slices():
    instances = mig((3, 0, 5952, {"multiprocessor": 14}), (2, 0, 11968, {"multiprocessor": 28}))
    (gpu,) = gpus_of(card(instances, name="NVIDIA A30", memory="24576 MiB"))
    assert [(p.name, p.profile.id, p.start) for p in gpu.partitions] == [("2g.12gb", 5, 0), ("1g.6gb", 14, 2)]


def test_a_container_that_may_not_see_the_gpus_memory_still_has_its_instance():
    (gpu,) = gpus_of(card(mig((9, 0, 9728, {"multiprocessor": 14})), memory="Insufficient Permissions"))
    assert gpu.memory_mib is None
    assert [partition.name for partition in gpu.partitions] == ["1g.10gb"]


def test_more_devices_than_a_gpu_can_have_are_refused():
    with pytest.raises(GpuyardError, match="9 MIG devices; the limit is 8"):
        gpus_of(card(mig(*((n, 0, 1, {}) for n in range(9)))))


def test_the_simulated_nvidia_smi_shows_the_instances_that_nvml_has_now(simulate, scanner):
    host = simulate("a100")
    partitions.write_mig(host.root, SLOTS[0], [(9, 0, [1, 2]), (19, 4, [1])])
    report = subprocess.check_output([host.root / "usr/bin/nvidia-smi", "-q", "-x"])
    (captured,) = parse_capture(report).gpus()
    (scanned,) = scanner("nvidia", host).scan()
    wanted = [("1c.3g.20gb", (1, 0)), ("2c.3g.20gb", (1, 1)), ("1g.5gb", (2, 0))]
    assert [(p.name, p.ids) for p in captured.partitions] == wanted
    assert [(p.name, p.ids) for p in scanned.partitions] == wanted

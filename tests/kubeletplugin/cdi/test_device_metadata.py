"""What the checkpoint and the disk keep for the device metadata files."""

import json
import os
import stat

import pytest

from e2e.sandbox.names import NVIDIA
from gpuyard.kubeletplugin.cdi import device_metadata
from gpuyard.kubeletplugin.checkpoint import file
from gpuyard.kubeletplugin.storage import versioned_json
from tests.samples import SAMPLES

SAMPLE = SAMPLES / "agent/checkpoint-with-requests.json"


def test_a_stored_request_can_be_read_back_from_its_mount(tmp_path):
    loaded = file.load(SAMPLE)
    (claim,) = loaded.claims.values()
    (mount,) = device_metadata.mounts(tmp_path, claim, claim.devices[0].name)
    assert mount.container_path.endswith(f"/resourceclaimtemplates/gpu/card/{NVIDIA}-metadata.json")
    assert device_metadata.read_mount(claim.key, mount) == device_metadata.MountedRequest(
        "card/large", None, "gpu"
    )


def test_a_stored_request_is_written_back_whole(tmp_path):
    file.save(tmp_path / "saved.json", file.load(SAMPLE))
    assert json.loads((tmp_path / "saved.json").read_text()) == json.loads(SAMPLE.read_text())


@pytest.mark.parametrize("name", ['"card/large"', '"gpu"'])
def test_a_stored_name_that_would_leave_its_folder_is_damage(tmp_path, name):
    path = tmp_path / "checkpoint.json"
    path.write_text(SAMPLE.read_text().replace(name, '"../../etc"'))
    with pytest.raises(versioned_json.UnreadableFileError, match="where a name belongs"):
        file.load(path)


def test_any_user_can_read_a_file_whatever_the_agents_umask_is(tmp_path):
    before = os.umask(0o077)
    try:
        device_metadata.MetadataFolder(tmp_path).write({"file.json": b"{}"})
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / device_metadata.FOLDER / "file.json").stat().st_mode) == 0o644

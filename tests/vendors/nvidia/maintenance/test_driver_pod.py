"""What the driver pod mounts on each OS, and what its scripts do."""

import subprocess

import pytest

from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.domain.driver_upgrade import DriverConfigs
from gpuyard.vendors.nvidia.maintenance.driver_pod import driver_pod

MIRROR = {"repoConfig": {"name": "mirror"}, "certConfig": {"name": "ca"}}
MIRROR_FILES = DriverConfigs({"a.repo": ""}, {"a.crt": ""})
NO_FILES = DriverConfigs()
RED_HAT_FILES = {"/etc/yum.repos.d/a.repo": "mirror", "/etc/pki/ca-trust/extracted/pem/a.crt": "ca"}
SUSE_CREDENTIALS = {path: path for path in ("/etc/zypp/credentials.d", "/etc/SUSEConnect")}


def pod(os_id="ubuntu", configs=NO_FILES, **fields):
    spec = DriverSpec.model_validate({"repository": "nvidia", "version": "580"} | fields)
    return driver_pod(spec, configs, "image", os_id, "/")


def sources(spec):
    """The host path or the ConfigMap behind each mount of the driver's container."""
    volumes = {
        v["name"]: v["hostPath"]["path"] if "hostPath" in v else v["configMap"]["name"]
        for v in spec["volumes"]
    }
    return {mount["mountPath"]: volumes[mount["name"]] for mount in spec["containers"][0]["volumeMounts"]}


@pytest.mark.parametrize(
    ("os_id", "fields", "wanted"),
    [
        (
            "rhel",
            {},
            {
                "/run/secrets/etc-pki-entitlement": "/etc/pki/entitlement",
                "/run/secrets/redhat.repo": "/etc/yum.repos.d/redhat.repo",
                "/run/secrets/rhsm": "/etc/rhsm",
            },
        ),
        ("rhel", MIRROR, RED_HAT_FILES),
        ("rhel", {"usePrecompiled": True}, {}),
        ("rocky", {}, {}),
        ("ol", MIRROR, RED_HAT_FILES),
        ("sles", {}, SUSE_CREDENTIALS),
        (
            "sles",
            MIRROR,
            SUSE_CREDENTIALS | {"/etc/zypp/repos.d/a.repo": "mirror", "/etc/pki/trust/anchors/a.crt": "ca"},
        ),
        ("sl-micro", {"usePrecompiled": True}, {"/run/host/lib/modules": "/lib/modules"}),
        (
            "ubuntu",
            MIRROR,
            {"/etc/apt/sources.list.d/a.repo": "mirror", "/usr/local/share/ca-certificates/a.crt": "ca"},
        ),
        ("ubuntu", {"rdma": {"useHostMofed": True}}, {}),
        (
            "ubuntu",
            {"rdma": {"enabled": True, "useHostMofed": True}},
            {"/run/mellanox/drivers/usr/src": "/usr/src"},
        ),
    ],
)
def test_each_os_gets_the_mounts_that_its_image_expects(os_id, fields, wanted):
    found = sources(pod(os_id, MIRROR_FILES if fields is MIRROR else NO_FILES, **fields))
    assert dict(found.items() - sources(pod()).items()) == wanted


@pytest.fixture
def run(tmp_path):
    """Run a script of the pod with `tmp_path` as its root. Any wait in it ends it with the status 7."""

    def run(command, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        script = command[2].replace("/run/", f"{tmp_path}/run/").replace("/host-sys/", f"{tmp_path}/sys/")
        tools = 'alias nvidia-smi=true\nsleep() { exit 7; }\nrmmod() { echo unloaded "$1"; }\n'
        return subprocess.run(["sh", "-c", tools + script], capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize(("status", "ready"), [("NotReady", False), ("Ready", True), (None, True)])
def test_the_driver_is_ready_only_once_its_daemons_are(run, tmp_path, status, ready):
    files = {"sys/module/nvidia/refcnt": 0}
    files |= {"run/nvidia/validations/.driver-daemons-status": status} if status else {}
    result = run(pod()["containers"][0]["startupProbe"]["exec"]["command"], files)
    assert (result.returncode == 0) == ready
    assert (tmp_path / "run/nvidia/validations/.driver-ctr-ready").exists() == ready


def test_a_new_pod_forgets_the_status_that_a_crashed_one_has_left(run, tmp_path):
    status = "run/nvidia/validations/.driver-daemons-status"
    run(pod()["initContainers"][0]["command"], {status: "NotReady"})
    assert not (tmp_path / status).exists()


def test_a_new_pod_unloads_only_the_open_source_drivers(run):
    files = {f"sys/module/{name}/refcnt": 0 for name in ("nouveau", "nova_core", "vfio_pci", "nvidia")}
    result = run(pod()["initContainers"][0]["command"], files)
    assert result.stdout == "unloaded nouveau\nunloaded nova_core\n"


@pytest.mark.parametrize(
    ("on_host", "vendor", "present", "waits"),
    [
        (False, "0x8086", "nothing", False),
        (False, "0x15b3", "sys/module/mlx5_core/refcnt", True),
        (False, "0x15b3", "run/mellanox/drivers/.driver-ready", False),
        (True, "0x15b3", "run/mellanox/drivers/.driver-ready", True),
        (True, "0x15b3", "sys/module/mlx5_core/refcnt", False),
    ],
)
def test_a_node_with_a_mellanox_device_waits_for_the_ofed_that_was_named(
    run, on_host, vendor, present, waits
):
    command = pod(rdma={"enabled": True, "useHostMofed": on_host})["initContainers"][1]["command"]
    result = run(command, {"sys/bus/pci/devices/0000:01:00.0/vendor": vendor, present: ""})
    assert result.returncode == (7 if waits else 0)

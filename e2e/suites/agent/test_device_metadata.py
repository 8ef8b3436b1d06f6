"""The files of KEP-5304, as Kubernetes' library and KubeVirt look for them and read them."""

import json
from pathlib import Path

from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until
from e2e.suites.agent.test_device_plugin import UNTIL_SIGNALLED, end_container

FOLDER = "/var/run/kubernetes.io/dra-device-attributes"
BETA, ALPHA = "metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1"
RESTRICTED = {"runAsUser": 107, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}


def decode(text):
    """The objects of a stream, by version and in order."""
    objects = {}
    while text := text.lstrip():
        item, end = json.JSONDecoder().raw_decode(text)
        objects[item["apiVersion"]], text = item, text[end:]
    return objects


def addresses(item):
    """By request."""
    return {
        entry["name"]: [
            d["attributes"]["resource.kubernetes.io/pciBusID"]["string"] for d in entry["devices"]
        ]
        for entry in item["requests"]
    }


def mounted(rig):
    """What the CDI specs would put into a container that has all of their devices."""
    devices = [device["containerEdits"] for spec in rig.specs() for device in spec["devices"]]
    return {
        mount["containerPath"].removeprefix(f"{FOLDER}/"): Path(mount["hostPath"]).read_text()
        for edits in devices
        for mount in edits.get("mounts", ())
        if mount["containerPath"].startswith(FOLDER)
    }


def test_each_container_reads_the_files_of_its_own_requests_even_after_a_restart_with_no_agent(real):
    real.simulate("h100:3,flex170")
    real.start()
    choices = [
        {"name": "many", "deviceClassName": NVIDIA, "count": 9},
        {"name": "any", "deviceClassName": INTEL},
    ]
    requests = [request(name="pair", count=2), {"name": "video", "firstAvailable": choices}]
    named = {"metadata": {"name": "named.claim"}, "spec": {"devices": {"requests": requests}}}
    uid = real.api.create(claims(real.namespace), named)["metadata"]["uid"]
    template = {"metadata": {"name": "template"}, "spec": {"spec": {"devices": {"requests": [request()]}}}}
    real.api.create(claims(real.namespace).replace("resourceclaims", "resourceclaimtemplates"), template)
    wanted = {"all": [{"name": "first"}, {"name": "second"}], "one": [{"name": "first", "request": "video"}]}
    common = {
        "image": "busybox:1.37",
        "command": ["sh", "-c", UNTIL_SIGNALLED],
        "securityContext": RESTRICTED,
    }
    spec = {
        "containers": [
            {"name": name, "resources": {"claims": own}, **common} for name, own in wanted.items()
        ],
        "resourceClaims": [
            {"name": "first", "resourceClaimName": "named.claim"},
            {"name": "second", "resourceClaimTemplateName": "template"},
        ],
        "terminationGracePeriodSeconds": 1,
    }
    real.api.create(pods(real.namespace), {"metadata": {"name": "pod"}, "spec": spec})
    until("both containers", lambda: real.pod("pod")["status"]["phase"] == "Running")

    def files(container):
        script = f"cd {FOLDER}; for f in $(find * -type f); do echo $f $(cat $f); done"
        output = real.cluster.kubectl(
            "exec", "-n", real.namespace, "pod", "-c", container, "--", "sh", "-c", script
        )
        return {path: decode(text) for path, text in (line.split(" ", 1) for line in output.splitlines())}

    pair = f"resourceclaims/named.claim/pair/{NVIDIA}-metadata.json"
    video = f"resourceclaims/named.claim/video/{INTEL}-metadata.json"
    templated = f"resourceclaimtemplates/second/gpu/{NVIDIA}-metadata.json"
    found = files("all")
    assert (sorted(found), files("one")) == ([pair, video, templated], {video: found[video]})
    assert [list(objects) for objects in found.values()] == [[BETA, ALPHA]] * 3
    allocated = [SLOTS[GPU.index(name)] for name in real.allocated("named.claim")[:2]]
    assert addresses(found[pair][BETA]) == addresses(found[pair][ALPHA]) == {"pair": allocated}
    assert addresses(found[video][BETA]) == {"video/any": [SLOTS[3]]}
    # KubeVirt reads this version, and wants the name by which the virtual machine knows the request.
    assert addresses(found[video][ALPHA]) == {"video": [SLOTS[3]]}
    identity = {"name": "named.claim", "namespace": real.namespace, "uid": uid, "generation": 1}
    assert (found[video][BETA]["kind"], found[video][BETA]["metadata"]) == ("DeviceMetadata", identity)
    (device,) = found[video][BETA]["requests"][0]["devices"]
    assert (device["driver"], device["pool"], device["name"]) == (INTEL, real.node.name, FLEX[3])
    assert device["attributes"].items() <= real.devices()[FLEX[3]]["attributes"].items()
    assert (found[templated][BETA]["podClaimName"], "podClaimName" in found[pair][BETA]) == ("second", False)

    real.agent.process.stop()
    end_container(real, "pod", "all")
    real.wait_running("pod", restarts=1)
    assert files("all") == found
    real.start()
    real.delete_pod("pod")
    assert list((real.state_dir / "device-metadata").iterdir()) == []


def test_the_files_come_back_after_the_cdi_folder_or_the_checkpoint_is_lost(bare):
    bare.simulate("h100:2")
    bare.start()
    shared = [bare.result(GPU[0], request=name, adminAccess=True) for name in ("first/sub", "second")]
    named, templated = bare.allocate("named", *shared), bare.allocate("generated", GPU[1])
    annotations = {"resource.kubernetes.io/pod-claim-name": "vm"}
    bare.api.patch(f"{claims(bare.namespace)}/generated", {"metadata": {"annotations": annotations}})
    assert (bare.prepare(named).error, bare.prepare(templated).error) == ("", "")
    before = mounted(bare)
    folders = ["resourceclaims/named/first", "resourceclaims/named/second", "resourceclaimtemplates/vm/gpu"]
    assert sorted(before) == [f"{folder}/{NVIDIA}-metadata.json" for folder in folders]

    bare.agent.process.stop()
    for path in (*bare.node.cdi_dir.iterdir(), *(bare.state_dir / "device-metadata").iterdir()):
        path.unlink()
    bare.start()
    until("the files", lambda: mounted(bare) == before)

    bare.agent.process.stop()
    bare.checkpoint.unlink()
    bare.start()
    bare.wait_for_event("CheckpointRebuilt")
    for path in bare.node.cdi_dir.iterdir():
        path.unlink()
    until("the specs", lambda: mounted(bare) == before)
    bare.unprepare(named)
    assert len(list((bare.state_dir / "device-metadata").iterdir())) == 1


def test_a_passed_through_gpu_has_its_address_and_an_annotation_cannot_move_the_file(bare):
    with bare.simulate("h100").change() as machine:
        machine.cards[0].driver = "vfio-pci"
    bare.start()
    claim = bare.allocate("vm", f"{GPU[0]}-vfio")
    annotations = {"resource.kubernetes.io/pod-claim-name": "../../../../etc"}
    bare.api.patch(f"{claims(bare.namespace)}/vm", {"metadata": {"annotations": annotations}})
    assert not bare.prepare(claim).error
    ((path, text),) = mounted(bare).items()
    assert path == f"resourceclaims/vm/gpu/{NVIDIA}-metadata.json"
    assert addresses(decode(text)[ALPHA]) == {"gpu": [SLOTS[0]]}

"""The files of KEP-5304, as Kubernetes' library and KubeVirt look for them and read them."""

import json
from pathlib import Path

from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.manifests import request
from e2e.sandbox.names import FLEX, GPU, INTEL, NVIDIA, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.agent.test_device_plugin import UNTIL_SIGNALLED, end_container
from e2e.suites.scenario import Scenario

FOLDER = "/var/run/kubernetes.io/dra-device-attributes"
BETA = "metadata.resource.k8s.io/v1beta1"
ALPHA = "metadata.resource.k8s.io/v1alpha1"
RESTRICTED = {"runAsUser": 107, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}


def decode(text):
    """Return a file's JSON objects in order, by API version."""
    objects = {}
    while text := text.lstrip():
        item, end = json.JSONDecoder().raw_decode(text)
        objects[item["apiVersion"]] = item
        text = text[end:]
    return objects


def addresses(item):
    """Return the devices' PCI addresses, by request."""
    return {
        entry["name"]: [
            d["attributes"]["resource.kubernetes.io/pciBusID"]["string"] for d in entry["devices"]
        ]
        for entry in item["requests"]
    }


def mounted(node):
    """Return the files that the CDI specs would put into a container that has all of their devices."""
    devices = [device["containerEdits"] for spec in node.cdi_specs() for device in spec["devices"]]
    return {
        mount["containerPath"].removeprefix(f"{FOLDER}/"): Path(mount["hostPath"]).read_text()
        for edits in devices
        for mount in edits.get("mounts", ())
        if mount["containerPath"].startswith(FOLDER)
    }


class TestMetadataFiles(Scenario):
    def files(self, container):
        script = f"cd {FOLDER}; for f in $(find * -type f); do echo $f $(cat $f); done"
        output = self.real_node.cluster.kubectl(
            "exec", "-n", self.real_node.namespace, "pod", "-c", container, "--", "sh", "-c", script
        )
        return {path: decode(text) for path, text in (line.split(" ", 1) for line in output.splitlines())}

    def test_each_container_gets_the_files_of_its_own_requests(self, real_node):
        self.real_node = real_node
        real_node.simulate("h100:3,flex170")
        real_node.start_agent()
        choices = [
            {"name": "many", "deviceClassName": NVIDIA, "count": 9},
            {"name": "any", "deviceClassName": INTEL},
        ]
        requests = [request(name="pair", count=2), {"name": "video", "firstAvailable": choices}]
        named = {"metadata": {"name": "named.claim"}, "spec": {"devices": {"requests": requests}}}
        self.uid = real_node.api.create(claims(real_node.namespace), named)["metadata"]["uid"]
        template = {
            "metadata": {"name": "template"},
            "spec": {"spec": {"devices": {"requests": [request()]}}},
        }
        real_node.api.create(
            claims(real_node.namespace).replace("resourceclaims", "resourceclaimtemplates"), template
        )
        wanted = {
            "all": [{"name": "first"}, {"name": "second"}],
            "one": [{"name": "first", "request": "video"}],
        }
        common = {
            "image": "busybox:1.37",
            "command": ["sh", "-c", UNTIL_SIGNALLED],
            "securityContext": RESTRICTED,
        }
        spec = {
            "containers": [
                {"name": name, "resources": {"claims": names}, **common} for name, names in wanted.items()
            ],
            "resourceClaims": [
                {"name": "first", "resourceClaimName": "named.claim"},
                {"name": "second", "resourceClaimTemplateName": "template"},
            ],
            "terminationGracePeriodSeconds": 1,
        }
        real_node.api.create(pods(real_node.namespace), {"metadata": {"name": "pod"}, "spec": spec})
        until("both containers", lambda: real_node.pod("pod")["status"]["phase"] == "Running")

        self.pair = f"resourceclaims/named.claim/pair/{NVIDIA}-metadata.json"
        self.video = f"resourceclaims/named.claim/video/{INTEL}-metadata.json"
        self.templated = f"resourceclaimtemplates/second/gpu/{NVIDIA}-metadata.json"
        self.found = self.files("all")
        assert sorted(self.found) == [self.pair, self.video, self.templated]
        assert self.files("one") == {self.video: self.found[self.video]}

    def test_the_files_describe_the_allocation_in_both_versions(self, real_node):
        assert [list(objects) for objects in self.found.values()] == [[BETA, ALPHA]] * 3
        allocated = [SLOTS[GPU.index(name)] for name in real_node.allocated_devices("named.claim")[:2]]
        assert (
            addresses(self.found[self.pair][BETA])
            == addresses(self.found[self.pair][ALPHA])
            == {"pair": allocated}
        )
        assert addresses(self.found[self.video][BETA]) == {"video/any": [SLOTS[3]]}
        # KubeVirt reads this version, and wants the name by which the virtual machine knows the request.
        assert addresses(self.found[self.video][ALPHA]) == {"video": [SLOTS[3]]}
        identity = {"name": "named.claim", "namespace": real_node.namespace, "uid": self.uid, "generation": 1}
        assert self.found[self.video][BETA]["kind"] == "DeviceMetadata"
        assert self.found[self.video][BETA]["metadata"] == identity
        (device,) = self.found[self.video][BETA]["requests"][0]["devices"]
        assert device["driver"] == INTEL
        assert device["pool"] == real_node.name
        assert device["name"] == FLEX[3]
        assert device["attributes"].items() <= real_node.devices()[FLEX[3]]["attributes"].items()
        assert self.found[self.templated][BETA]["podClaimName"] == "second"
        assert "podClaimName" not in self.found[self.pair][BETA]

    def test_a_container_that_restarts_with_no_agent_keeps_them(self, real_node):
        real_node.agent.process.stop()
        end_container(real_node, "pod", "all")
        real_node.wait_running("pod", restarts=1)
        assert self.files("all") == self.found

    def test_they_are_removed_with_the_pod(self, real_node):
        real_node.start_agent()
        real_node.delete_pod("pod")
        assert list((real_node.state_dir / "device-metadata").iterdir()) == []


class TestLostFiles(Scenario):
    def test_each_request_has_a_file(self, bare_node):
        bare_node.simulate("h100:2")
        bare_node.start_agent()
        shared = [
            bare_node.allocation_result(GPU[0], request=name, adminAccess=True)
            for name in ("first/sub", "second")
        ]
        self.named = bare_node.allocate("named", *shared)
        templated = bare_node.allocate("generated", GPU[1])
        annotations = {"resource.kubernetes.io/pod-claim-name": "vm"}
        bare_node.api.patch(
            f"{claims(bare_node.namespace)}/generated", {"metadata": {"annotations": annotations}}
        )
        assert bare_node.prepare(self.named).error == ""
        assert bare_node.prepare(templated).error == ""
        self.before = mounted(bare_node)
        folders = [
            "resourceclaims/named/first",
            "resourceclaims/named/second",
            "resourceclaimtemplates/vm/gpu",
        ]
        assert sorted(self.before) == [f"{folder}/{NVIDIA}-metadata.json" for folder in folders]

    def test_they_come_back_after_the_cdi_folder_is_lost(self, bare_node):
        bare_node.agent.process.stop()
        for path in (
            *bare_node.sandbox.cdi_dir.iterdir(),
            *(bare_node.state_dir / "device-metadata").iterdir(),
        ):
            path.unlink()
        bare_node.start_agent()
        until("the files", lambda: mounted(bare_node) == self.before)

    def test_they_come_back_after_the_checkpoint_is_lost(self, bare_node):
        bare_node.agent.process.stop()
        bare_node.checkpoint.unlink()
        bare_node.start_agent()
        bare_node.wait_for_event("CheckpointRebuilt")
        for path in bare_node.sandbox.cdi_dir.iterdir():
            path.unlink()
        until("the specs", lambda: mounted(bare_node) == self.before)
        bare_node.unprepare(self.named)
        assert len(list((bare_node.state_dir / "device-metadata").iterdir())) == 1


def test_a_passed_through_gpus_file_cannot_be_moved_by_an_annotation(bare_node):
    with bare_node.simulate("h100").change() as machine:
        machine.cards[0].driver = "vfio-pci"
    bare_node.start_agent()
    claim = bare_node.allocate("vm", f"{GPU[0]}-vfio")
    annotations = {"resource.kubernetes.io/pod-claim-name": "../../../../etc"}
    bare_node.api.patch(f"{claims(bare_node.namespace)}/vm", {"metadata": {"annotations": annotations}})
    assert not bare_node.prepare(claim).error
    ((path, text),) = mounted(bare_node).items()
    assert path == f"resourceclaims/vm/gpu/{NVIDIA}-metadata.json"
    assert addresses(decode(text)[ALPHA]) == {"gpu": [SLOTS[0]]}

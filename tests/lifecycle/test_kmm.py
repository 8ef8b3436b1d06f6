"""An out-of-tree Intel driver, against the real CRD of Kernel Module Management."""

from e2e.waiting import until

MODULES = "/apis/kmm.sigs.x-k8s.io/v1beta1/namespaces/gpuyard/modules"
MODULE = f"{MODULES}/gpuyard-gpu"


def test_the_module_is_made_once_kmm_is_there_and_anew_when_it_gains_a_version(site):
    mappings = [{"regexp": "^6[.].*", "containerImage": "vendor.test/xe:${KERNEL_FULL_VERSION}"}]
    site.begin(kernelModule={"kernelMappings": mappings})
    site.wait_for("KernelModuleReady", "NotInstalled")
    site.install_crds("kmm*")
    module = until("the Module", lambda: site.api.get(MODULE))
    container = module["spec"]["moduleLoader"]["container"]
    assert container["modprobe"]["moduleName"] == "xe"
    assert container["kernelMappings"] == [mappings[0] | {"inTreeModulesToRemove": ["xe"]}]

    counts = {"desiredNumber": 3, "availableNumber": 2, "nodesMatchingSelectorNumber": 3}
    site.api.patch(f"{MODULE}/status", {"status": {"moduleLoader": counts}})
    site.wait_for("KernelModuleReady", "Loading", "2 of 3")
    assert site.settled()["kmmStatus"] == "2/3"

    site.change(kernelModule={"version": "2"})
    until("another Module", lambda: site.api.get(MODULE)["metadata"]["uid"] != module["metadata"]["uid"])
    site.change(kernelModule=None)
    until("it to go", lambda: not site.names(MODULES))

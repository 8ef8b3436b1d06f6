"""An integrated GPU beside cards, with the real scheduler."""

from e2e.sandbox.names import INTEL, NEUTRAL
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until

INTEGRATED = "0000-00-02-0-0xa780"
AT_LEAST = f"device.capacity['{INTEL}'].memory.compareTo(quantity('4Gi')) >= 0"


def test_it_is_not_any_gpu_and_breaks_no_memory_selector_shared_or_not(site, real):
    site.open()
    real.simulate("uhd770,flex170")
    real.start()
    site.gpu_class("any")
    site.wait_for_reason("Reconciled", path="/apis/gpuyard.dev/v1alpha1/gpuclasses/any")
    until(
        "the card's class",
        lambda: real.devices()["0000-19-00-0-0x56c0"]["attributes"]["gpuyard.dev/classes"]["string"],
    )
    assert real.devices()[INTEGRATED]["attributes"]["gpuyard.dev/classes"] == {"string": ""}
    real.run_pod("card", request(NEUTRAL))
    assert real.gpu_nodes("card") == ["dri/card2"]

    # Only the integrated GPU is free now, so the scheduler has to try each selector on it.
    refused = {
        "any": request(NEUTRAL),
        "capacity": request(INTEL, cel=AT_LEAST),
        "attribute": request(INTEL, cel="device.attributes['gpuyard.dev'].memoryMiB >= 4096"),
    }
    for name, wanted in refused.items():
        real.create_pod(name, wanted)
        real.wait_unschedulable(name)
        assert "CEL" not in str(real.pod(name)["status"])
        real.delete_pod(name)

    site.layout({"vendor": "intel", "sharing": {"shares": 2}})
    until("it to be shared", lambda: f"{INTEGRATED}-share-1" in real.devices())
    real.create_pod("large", request(INTEL, cel=AT_LEAST))
    real.wait_unschedulable("large")
    for name in ("one", "two"):
        real.run_pod(name, request(INTEL, cel="device.attributes['gpuyard.dev'].integrated"))
        assert real.gpu_nodes(name) == ["dri/card1"]

"""A GPUPartitionLayout's status, given the progress of its GPUs."""

from gpuyard.api.gpupartitionlayout.crd import MAX_LISTED
from gpuyard.controller.gpupartitionlayout.reconciler import status

LAYOUT = {"metadata": {"name": "layout", "generation": 3}}


def gpu(node, step, **fields):
    return {"node": node, "slot": "0000:18:00.0", "step": step, **fields}


def test_a_layout_that_selects_no_gpu_is_not_ready():
    (ready,) = status(LAYOUT, [])["conditions"]
    assert ready["status"] == "False"
    assert ready["reason"] == "NoGPUs"


def test_a_layout_is_ready_once_every_gpu_has_settled():
    (ready,) = status(LAYOUT, [gpu("a", "Settled"), gpu("b", "Settled")])["conditions"]
    assert ready["status"] == "True"
    assert ready["observedGeneration"] == 3


def test_the_condition_names_the_gpu_that_is_worst_off():
    steps = [gpu("a", "Waiting"), gpu("b", "Blocked", message="a pod has it"), gpu("c", "Settled")]
    (ready,) = status(LAYOUT, steps)["conditions"]
    assert ready["reason"] == "Blocked"
    assert ready["message"] == "b/0000:18:00.0: a pod has it"


def test_an_unsettled_gpu_is_listed_however_many_have_settled():
    settled = [gpu(f"node-{number}", "Settled") for number in range(MAX_LISTED)]
    written = status(LAYOUT, [*settled, gpu("z", "Partitioning")])
    assert written["selected"] == MAX_LISTED + 1
    assert written["settled"] == MAX_LISTED
    assert len(written["gpus"]) == MAX_LISTED
    assert written["gpus"][0]["node"] == "z"

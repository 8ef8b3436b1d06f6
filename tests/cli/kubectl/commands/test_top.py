"""The summary line of `kubectl gpu top`."""

from gpuyard.cli.kubectl.commands.top import summarize

BUSY = {"busy": 0.9, "pods": ["vision/train"]}
IDLE = {"busy": 0.1, "pods": []}
UNMEASURED = {"busy": None, "pods": ["vision/serve"]}


def test_the_summary_has_the_mean_utilization():
    assert summarize([BUSY, IDLE], []) == "2 GPUs, 1 in use; 50% busy on average"


def test_gpus_without_a_reading_are_left_out_of_the_mean():
    assert summarize([BUSY, UNMEASURED], []) == (
        "2 GPUs, 2 in use; 90% busy on average, not counting 1 GPU with no utilization reading"
    )


def test_a_silent_agent_is_named():
    assert summarize([], ["node-7"]) == "0 GPUs, 0 in use; no answer from the agent on node-7"

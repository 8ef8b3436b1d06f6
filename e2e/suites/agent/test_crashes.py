"""The agent is killed at random lines of prepare and unprepare."""

import random

import grpc

from e2e.sandbox.fork_server import EntryPoint
from e2e.sandbox.names import GPU, NVIDIA

WANTS = {"a": [0], "b": [0], "c": [1], "d": [0, 1], "e": [2], "f": [1, 2]}
KILLS = 20


def test_kills_at_random_lines_leave_the_prepared_claims_consistent(bare_node, tmp_path):
    """As the kubelet does, run a pod once prepare has answered, and unprepare whatever was asked for."""
    bare_node.simulate("h100:3")
    claims = {name: bare_node.allocate(name, *(GPU[n] for n in gpus)) for name, gpus in WANTS.items()}
    crash_file = tmp_path / "crash"
    chance = random.Random(20261225)
    crashing = {
        "command": [EntryPoint("tests.support.crash_injector:main")],
        "env": {"CRASH_FILE": str(crash_file)},
    }
    bare_node.start_agent(**crashing)
    running = {}
    asked = set()
    kills = 0
    refusals = 0
    while kills < KILLS:
        if chance.random() < 0.2:
            crash_file.write_text(str(chance.randrange(220)))
        batch = chance.sample(sorted(WANTS), chance.choice((1, 1, 2)))
        try:
            if chance.random() < 0.55:
                asked.update(batch)
                answers = bare_node.agent.plugin(NVIDIA).prepare(*(claims[name] for name in batch))
                for name in batch:
                    if (answer := answers[claims[name]["uid"]]).error:
                        assert any(set(WANTS[name]) & set(WANTS[other]) for other in asked - {name})
                        assert name not in running
                        refusals += 1
                    else:
                        running[name] = answer
            else:
                running = {name: answer for name, answer in running.items() if name not in batch}
                answers = bare_node.agent.plugin(NVIDIA).unprepare(*(claims[name] for name in batch))
                assert not any(answer.error for answer in answers.values())
                asked.difference_update(batch)
        except grpc.RpcError:
            assert bare_node.agent.process.wait() == -9
            crash_file.unlink()
            kills += 1
            bare_node.start_agent(**crashing)
        nodes = [
            node
            for answer in running.values()
            for node in bare_node.granted_device_nodes(answer)
            if node[-1].isdigit()
        ]
        assert sorted(nodes) == sorted({f"/dev/nvidia{n}" for name in running for n in WANTS[name]})
        assert (
            {claims[name]["uid"] for name in running}
            <= bare_node.prepared_claims()
            <= {claims[name]["uid"] for name in asked}
        )

    assert refusals
    for name in asked:
        bare_node.unprepare(claims[name])
    assert list(bare_node.sandbox.cdi_dir.iterdir()) == []
    assert bare_node.prepared_claims() == set()
    assert len(list(bare_node.sandbox.kubelet_root.glob("**/*.sock"))) == 4

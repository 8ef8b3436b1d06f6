"""The plugin follows kubectl's conventions for output, contexts, completion and pipes."""

import csv
import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
from contextlib import contextmanager, suppress

import yaml

from e2e.sandbox import programs
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import CORDONS
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario

PLUGIN = GPUYARD.with_name("kubectl-gpu")
HOSTILE_TEXT = "=cmd|' /C calc'!A0\x1b]0;owned\x07"


@contextmanager
def terminal(env, columns, *arguments, **variables):
    """Run the plugin on a terminal. Yield its process, and a function that returns its output so far."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))
    base = {k: v for k, v in programs.environment().items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
    variables = base | {"KUBECONFIG": str(env.cluster.kubeconfig), "TERM": "xterm"} | variables
    seen = bytearray()

    def printed():
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 2**16))
        return seen.decode(errors="replace").replace("\r\n", "\n")

    # A shell's background job would inherit an ignored SIGINT.
    with subprocess.Popen(
        ["env", "--default-signal=INT", PLUGIN, *arguments], stdout=theirs, stderr=theirs, env=variables
    ) as process:
        try:
            yield process, printed
        finally:
            process.kill()
            for end in (ours, theirs):
                os.close(end)


def on_terminal(env, columns, *arguments, **variables):
    with terminal(env, columns, *arguments, **variables) as (process, printed):
        process.wait(60)
        return printed()


class TestOutput(Scenario):
    """A GPU's name and a cordon's reason hold a formula and terminal escapes."""

    def test_no_format_passes_on_hostile_text(self, env):
        self.node = env.add_schedulable_node("h100:2")
        self.node.wait_for_phases("Ready", "Ready")
        self.node.set_nvml(0, name=HOSTILE_TEXT)
        self.node.set_card(0, bindings=1)
        until(
            "the name",
            lambda: "calc" in self.node.physical_gpus()[0]["status"]["capabilities"]["productName"],
        )
        env.put_resource(
            CORDONS, "GPUCordon", "one", {"node": self.node.name, "slot": SLOTS[0], "reason": HOSTILE_TEXT}
        )
        self.node.host.fault(SLOTS[1], "lost")
        self.node.wait_for_phases("Ready", "Lost")
        until("the cordon", lambda: "1 cordoned" in env.kubectl_gpu("status", code=3).stdout)

        self.outputs = {
            form: env.kubectl_gpu("-o", form, "status", code=3).stdout
            for form in ("wide", "json", "YAML", "csv")
        }
        assert not any("\x1b" in text or "\x07" in text for text in self.outputs.values())
        data = json.loads(self.outputs["json"])
        assert yaml.safe_load(self.outputs["YAML"]) == data
        assert data["states"] == {"cordoned": 1, "lost": 1}
        assert data["exceptions"][1]["model"] == HOSTILE_TEXT
        assert [row["model"][:5] for row in csv.DictReader(self.outputs["csv"].splitlines())] == [
            "NVIDI",
            "'=cmd",
        ]

    def test_the_wide_format_has_more_columns(self, env):
        assert "UUID" in self.outputs["wide"]
        assert "UUID" not in env.kubectl_gpu("status", code=3).stdout

    def test_a_selector_that_matches_nothing_still_shows_the_problem(self, env):
        env.controller.wait_for_condition("Ready", "NoUsableGPUs", "it is cordoned")
        counts, problem = env.kubectl_gpu("status", "-l", "pool=none", code=3).stdout.splitlines()
        assert counts == "0 nodes; 0 GPUs"
        assert "no GPU is usable, although the agents have found 2" in problem

    def test_a_terminal_gets_colour(self, env):
        assert "\x1b[31mlost\x1b[0m" in on_terminal(env, 200, "status")

    def test_a_narrow_terminal_gets_short_lines(self, env):
        narrow = on_terminal(env, 40, "status", NO_COLOR="1")
        assert "\x1b" not in narrow
        assert max(map(len, narrow.splitlines())) <= 40
        assert f"SLOT    {SLOTS[1]}" in narrow

    def test_an_unreachable_nodes_gpus_are_counted(self, env):
        env.api.patch(
            f"{self.node.path}/status",
            {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}},
        )
        assert "2 unreachable" in env.kubectl_gpu("status", code=3).stdout


def test_top_is_live_on_a_terminal_until_it_is_interrupted(env):
    node = env.add_schedulable_node("h100")
    until("the agent", lambda: SLOTS[0] in env.controller.query_with_plugin("top").stdout)
    port = env.controller.history_port()
    with terminal(env, 100, "top", node.name, "--interval=0.2", f"--local-port={port}") as (
        process,
        printed,
    ):
        until("a first view", lambda: "0% busy" in printed())
        node.set_nvml(0, utilization=73)
        until("the next", lambda: "73% busy" in printed())
        process.send_signal(signal.SIGINT)
        until("its end", lambda: printed() and process.poll() is not None)
        assert process.returncode == 130
        assert "Traceback" not in printed()
        assert "\x1b[?1049l" in printed()


class TestLikeKubectl(Scenario):
    def test_each_bad_context_gives_one_line(self, env, tmp_path):
        self.node = env.add_schedulable_node("l4")
        self.node.wait_for_phases("Ready")
        config = json.loads(env.cluster.kubeconfig.read_text())
        config["clusters"].append({"name": "down", "cluster": {"server": "https://127.0.0.1:1"}})
        config["users"].append({"name": "stale", "user": {"token": "hunter2"}})
        # The stronger user behind it could explain any pod.
        as_visitor = {"as": "visitor", "as-groups": ["guests", "others"]}
        config["users"].append({"name": "visitor", "user": config["users"][0]["user"] | as_visitor})
        for name, changes in (
            ("media", {"namespace": "media"}),
            ("down", {"cluster": "down"}),
            ("stale", {"user": "stale"}),
            ("visitor", {"user": "visitor"}),
        ):
            config["contexts"].append({"name": name, "context": config["contexts"][0]["context"] | changes})
        path = tmp_path / "config"
        path.write_text(json.dumps(config))
        for context, complaint in {
            "media": "there is no pod x in the namespace media",
            "down": "cannot reach the cluster at https://127.0.0.1:1",
            "stale": "refused your credentials",
            "visitor": 'User "visitor" cannot',
            "typo": "typo",
        }.items():
            done = env.kubectl_gpu(f"--context={context}", "explain", "x", f"--kubeconfig={path}", code=1)
            (line,) = done.stderr.splitlines()
            assert complaint in line
            assert "hunter2" not in line
            assert done.stdout == ""

    def test_kubectl_completes_its_words(self, env):
        self.variables = (
            f"PATH={PLUGIN.parent}:{programs.environment()['PATH']}",
            f"KUBECONFIG={env.cluster.kubeconfig}",
        )
        for words, wanted in (
            ("sta", "status"),
            ("free -o y", "yaml"),
            ("usage --mo", "--month"),
            ("node host", self.node.name),
        ):
            assert (
                env.cluster.space.run(
                    "env", *self.variables, "kubectl", "__complete", "gpu", *words.split()
                ).split()[0]
                == wanted
            )

    def test_a_closed_pipe_is_no_error(self):
        closed, pipe = os.pipe()
        os.close(closed)
        done = subprocess.run(["env", *self.variables, PLUGIN, "free"], stdout=pipe, stderr=subprocess.PIPE)
        os.close(pipe)
        assert done.stderr == b""

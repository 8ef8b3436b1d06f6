"""It behaves like kubectl."""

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

PLUGIN = GPUYARD.with_name("kubectl-gpu")
RUDE = "=cmd|' /C calc'!A0\x1b]0;owned\x07"


@contextmanager
def terminal(site, columns, *arguments, **env):
    """Gives the process, and a function for all that it has printed so far."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))
    base = {k: v for k, v in programs.environment().items() if k not in ("NO_COLOR", "COLUMNS", "LINES")}
    env = base | {"KUBECONFIG": str(site.cluster.kubeconfig), "TERM": "xterm"} | env
    seen = bytearray()

    def printed():
        with suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 2**16))
        return seen.decode(errors="replace").replace("\r\n", "\n")

    # A shell's background job would inherit a deafness to SIGINT.
    with subprocess.Popen(
        ["env", "--default-signal=INT", PLUGIN, *arguments], stdout=theirs, stderr=theirs, env=env
    ) as process:
        try:
            yield process, printed
        finally:
            process.kill()
            for end in (ours, theirs):
                os.close(end)


def on_terminal(site, columns, *arguments, **env):
    with terminal(site, columns, *arguments, **env) as (process, printed):
        process.wait(60)
        return printed()


def test_formats_terminals_and_text_that_others_wrote(site):
    rig = site.bare("h100:2")
    site.wait_for_phases(rig, "Ready", "Ready")
    rig.set_nvml(0, name=RUDE)
    rig.set_card(0, bindings=1)
    until("the name", lambda: "calc" in site.physical(rig)[0]["status"]["capabilities"]["productName"])
    site.put(CORDONS, "GPUCordon", "one", {"node": rig.node.name, "slot": SLOTS[0], "reason": RUDE})
    rig.host.fault(SLOTS[1], "lost")
    site.wait_for_phases(rig, "Ready", "Lost")
    until("the cordon", lambda: "1 cordoned" in site.kubectl_gpu("status", code=3).stdout)

    forms = {
        form: site.kubectl_gpu("-o", form, "status", code=3).stdout
        for form in ("wide", "json", "YAML", "csv")
    }
    assert not any("\x1b" in text or "\x07" in text for text in forms.values())
    assert yaml.safe_load(forms["YAML"]) == (data := json.loads(forms["json"]))
    assert (data["states"], data["exceptions"][1]["model"]) == ({"cordoned": 1, "lost": 1}, RUDE)
    assert [row["model"][:5] for row in csv.DictReader(forms["csv"].splitlines())] == ["NVIDI", "'=cmd"]
    assert ("UUID" in forms["wide"], "UUID" in site.kubectl_gpu("status", code=3).stdout) == (True, False)
    site.wait_for("Ready", "NoUsableGPUs", "it is cordoned")
    counts, problem = site.kubectl_gpu("status", "-l", "pool=none", code=3).stdout.splitlines()
    assert (counts, "no GPU is usable, of 2 found" in problem) == ("0 nodes; 0 GPUs", True)

    assert "\x1b[31mlost\x1b[0m" in on_terminal(site, 200, "status")
    narrow = on_terminal(site, 40, "status", NO_COLOR="1")
    assert ("\x1b" in narrow, max(map(len, narrow.splitlines())) <= 40, f"SLOT    {SLOTS[1]}" in narrow) == (
        False,
        True,
        True,
    )

    site.api.patch(
        f"/api/v1/nodes/{rig.node.name}/status",
        {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}},
    )
    assert "2 unreachable" in site.kubectl_gpu("status", code=3).stdout


def test_top_is_live_on_a_terminal_and_ends_on_an_interrupt(site):
    rig = site.bare("h100")
    until("the agent", lambda: SLOTS[0] in site.ask("top").stdout)
    port = site.controller.url("history").rpartition(":")[2]
    with terminal(site, 100, "top", rig.node.name, "--interval=0.2", f"--local-port={port}") as (
        process,
        printed,
    ):
        until("a first view", lambda: "0% busy" in printed())
        rig.set_nvml(0, utilization=73)
        until("the next", lambda: "73% busy" in printed())
        process.send_signal(signal.SIGINT)
        until("its end", lambda: printed() and process.poll() is not None)
        assert (process.returncode, "Traceback" in printed(), "\x1b[?1049l" in printed()) == (
            130,
            False,
            True,
        )


def test_contexts_completion_and_a_closed_pipe(site, tmp_path):
    rig = site.bare("l4")
    site.wait_for_phases(rig, "Ready")
    config = json.loads(site.cluster.kubeconfig.read_text())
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
    (path := tmp_path / "config").write_text(json.dumps(config))
    for context, complaint in {
        "media": "there is no pod x in the namespace media",
        "down": "cannot reach the cluster at https://127.0.0.1:1",
        "stale": "refused your credentials",
        "visitor": 'User "visitor" cannot',
        "typo": "typo",
    }.items():
        done = site.kubectl_gpu(f"--context={context}", "explain", "x", f"--kubeconfig={path}", code=1)
        (line,) = done.stderr.splitlines()
        assert (complaint in line, "hunter2" in line, done.stdout) == (True, False, "")

    env = f"PATH={PLUGIN.parent}:{programs.environment()['PATH']}", f"KUBECONFIG={site.cluster.kubeconfig}"
    for words, wanted in (
        ("sta", "status"),
        ("free -o y", "yaml"),
        ("usage --mo", "--month"),
        ("node host", rig.node.name),
    ):
        assert (
            site.cluster.space.run("env", *env, "kubectl", "__complete", "gpu", *words.split()).split()[0]
            == wanted
        )

    closed, pipe = os.pipe()
    os.close(closed)
    done = subprocess.run(["env", *env, PLUGIN, "free"], stdout=pipe, stderr=subprocess.PIPE)
    os.close(pipe)
    assert done.stderr == b""

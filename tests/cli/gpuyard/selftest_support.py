"""Runs `gpuyard selftest`, and prepares simulated hosts for it."""

import json
import re

from tests.support.intel_sysfs import write


def selftest(gpuyard, root, *flags):
    done = gpuyard("selftest", "--host-root", root, "-o", "json", *flags)
    assert "Traceback" not in done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["passed"] else 1)
    return report


def having(report, result):
    return {(c["check"], c["gpu"], c["message"]) for c in report["checks"] if c["result"] == result}


def edit_report(host, *replacements):
    """Make nvidia-smi say something else than NVML does. Each pattern's first match is replaced."""
    path = host.root / ".simulator/nvidia-smi.xml"
    text = path.read_text()
    for pattern, replacement in replacements:
        text, count = re.subn(pattern, replacement, text, count=1)
        assert count, pattern
    path.write_text(text)


def install_xpu_smi(host, answers):
    """`answers` has the JSON to print, by the arguments."""
    write(host.root / "answers", {arguments: json.dumps(answer) for arguments, answer in answers.items()})
    write(host.root, {"usr/bin/xpu-smi": f'#!/bin/sh\nexec cat "{host.root}/answers/$*"'})
    (host.root / "usr/bin/xpu-smi").chmod(0o755)


def as_in_a_container(host, given):
    """NVML and /dev have only the GPU at that position, and sysfs has them all."""
    with host.change() as machine:
        machine.nvml["cards"] = machine.cards[given].address
    for node in host.root.glob("dev/nvidia[0-9]*"):
        if node.name != f"nvidia{machine.cards[given].minor}":
            node.unlink()

"""Kills this process after it has run a given number of lines of the agent's storage code.

`main` runs `gpuyard`. It crashes in the next prepare or unprepare once the file that $CRASH_FILE names has
that number.
"""

import os
import signal
import sys
from pathlib import Path

_WATCHED = (
    "kubeletplugin/checkpoint/claim_store.py",
    "kubeletplugin/checkpoint/file.py",
    "kubeletplugin/storage/versioned_json.py",
    "kubeletplugin/storage/atomic.py",
    "kubeletplugin/cdi/specs.py",
)


def crash_after_lines(lines):
    """Only the lines that the calling thread runs are counted."""

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.endswith(_WATCHED):
            return None
        if event == "line":
            lines -= 1
        if lines < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def _crashing(method):
    def call(*arguments):
        crash_file = Path(os.environ["CRASH_FILE"])
        if crash_file.exists():
            crash_after_lines(int(crash_file.read_text()))
        try:
            result = method(*arguments)
        finally:
            sys.settrace(None)
        if crash_file.exists():  # The work is done, but the kubelet never hears of it.
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return call


def main():
    from gpuyard.cli.gpuyard.main import main
    from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore

    ClaimStore.prepare = _crashing(ClaimStore.prepare)
    ClaimStore.unprepare = _crashing(ClaimStore.unprepare)
    main()

"""Kills this process after it has run a given number of lines of the agent's storage code.

`main` runs `gpuyard` with a fuse that is lit by writing that number to the file in $FUSE.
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
    """For the calling thread."""

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.endswith(_WATCHED):
            return None
        lines -= event == "line"
        if lines < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


def _fused(method):
    def call(*arguments):
        fuse = Path(os.environ["FUSE"])
        if fuse.exists():
            crash_after_lines(int(fuse.read_text()))
        try:
            result = method(*arguments)
        finally:
            sys.settrace(None)
        if fuse.exists():  # The work is done, but the kubelet never hears of it.
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return call


def main():
    from gpuyard.cli.gpuyard.main import main
    from gpuyard.kubeletplugin.checkpoint.claim_store import ClaimStore

    ClaimStore.prepare, ClaimStore.unprepare = _fused(ClaimStore.prepare), _fused(ClaimStore.unprepare)
    main()

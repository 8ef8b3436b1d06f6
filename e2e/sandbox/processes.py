"""Starts the sandbox's processes, in Linux namespaces of their own or, without root, in this machine's."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from e2e.sandbox import programs
from e2e.sandbox.fork_server import EntryPoint, Fork, enter_namespace
from e2e.sandbox.waiting import until

_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
# This is process 1 of a namespace. Its input closes however our process dies, and its exit then kills
# everything else in the namespace. A byte on its input makes it stay.
_INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(flush=True)
while sys.stdin.read(1):
    signal.pause()
"""


@cache
def why_no_namespaces() -> str | None:
    """Return the reason why this machine cannot run a kubelet, or None if it can."""
    if os.geteuid():
        return "a kubelet needs root"
    done = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return f"a kubelet needs namespaces of its own ({done.stderr.strip()})" if done.returncode else None


class Process:
    def __init__(self, popen: subprocess.Popen[bytes] | Fork, log: Path, *, forks: bool) -> None:
        self.log = log
        self._popen = popen
        self.pid = popen.pid
        if forks:  # nsenter stays behind as the parent, and passes no signal on.
            self.pid = until(
                "a process to start", lambda: next(iter(children(popen.pid)), None) or self._gone()
            )

    def running(self) -> bool:
        return self._popen.poll() is None

    def send(self, number: int) -> None:
        if self.running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self) -> int:
        try:
            return self._popen.wait(60)
        finally:
            self.send(signal.SIGKILL)

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.send(number)
        self._popen.send_signal(signal.SIGCONT)  # nsenter stops itself when its child is stopped.
        return self.wait()

    def _gone(self) -> int | None:
        return None if self.running() else self._popen.pid


class ProcessSpace:
    """Runs processes in this machine's own namespaces, and records each in `folder` for later cleanup."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prefix: Sequence[str] = ()
        self._target: int | None = None
        (folder / "logs").mkdir(parents=True)

    def start(self, name: str, *command: str | Path, env: Mapping[str, str] | None = None) -> Process:
        """Start a command in the background, with its output in logs/NAME.log."""
        log = self.folder / "logs" / f"{name}.log"
        env = {**programs.environment(), **(env or {})}
        popen: subprocess.Popen[bytes] | Fork
        with log.open("ab") as output:
            if isinstance(command[0], EntryPoint):
                popen = Fork(command, self.folder, env, (log, log), self._target)
            else:
                popen = subprocess.Popen(
                    [*self._prefix, *command],
                    cwd=self.folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        if not self._prefix:
            self._record(popen.pid)
        return Process(popen, log, forks=bool(self._prefix))

    def run(self, *command: str | Path, input: str | None = None) -> str:
        """Run a command to its end, and return its output."""
        return programs.run(*self._prefix, *command, input=input)

    def call(self, entry: EntryPoint, *arguments: str | Path, **env: str) -> subprocess.CompletedProcess[str]:
        """Run a forked program to its end, whatever its exit code."""
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            outputs = (Path(folder, "stdout"), Path(folder, "stderr"))
            command = (entry, *arguments)
            fork = Fork(command, self.folder, programs.environment() | env, outputs, self._target)
            return subprocess.CompletedProcess(command, fork.wait(600), *map(Path.read_text, outputs))

    def shell_prefix(self) -> str:
        """Return what a shell command needs in front of it to run in this space's network."""
        return ""

    @contextmanager
    def network(self) -> Iterator[None]:
        """Sockets and processes that this thread makes in the block are in this space's network."""
        yield

    def keep(self) -> None:
        """Let this space's processes outlive the current process."""

    def _record(self, pid: int) -> None:
        with (self.folder / "pids").open("a") as file:
            print(pid, _start_time(pid), file=file)


class IsolatedProcessSpace(ProcessSpace):
    """Runs processes in network, mount and process namespaces from which nothing outside can be reached."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._init_process = subprocess.Popen(
            [*_UNSHARE, sys.executable, "-I", "-c", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._init_process.stdout
        with self._init_process.stdout as ready:
            ready.readline()
        self.pid = self._target = children(self._init_process.pid)[0]
        self._record(self.pid)
        self._prefix = ("nsenter", f"--target={self.pid}", "--net", "--mount", "--pid", f"--wdns={folder}")
        self.ip("link set lo up")

    def ip(self, *commands: str) -> None:
        # Only the network is entered, so that a process ID in a command means what it means to us.
        with self.network():
            for command in commands:
                programs.run("busybox", "ip", *command.split())

    def shell_prefix(self) -> str:
        return f"nsenter --target={self.pid} --net "

    @contextmanager
    def network(self) -> Iterator[None]:
        with (
            Path("/proc/thread-self/ns/net").open() as before,
            Path(f"/proc/{self.pid}/ns/net").open() as ours,
        ):
            enter_namespace(ours.fileno())
            try:
                yield
            finally:
                enter_namespace(before.fileno())

    def keep(self) -> None:
        assert self._init_process.stdin
        self._init_process.stdin.write(b"\n")
        self._init_process.stdin.flush()


def kill_recorded_processes(folder: Path) -> None:
    """Kill what the spaces under `folder` have started. The start time guards against a reused process ID."""
    lines = [
        line
        for file in (*folder.glob("*/pids"), *folder.glob("pids"))
        for line in file.read_text().splitlines()
    ]
    recorded = [(int(pid), started) for pid, started in map(str.split, lines)]
    for pid, started in recorded:
        if _start_time(pid) == started:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    until(
        "the sandbox's processes to end",
        lambda: all(_start_time(pid) != started for pid, started in recorded),
    )


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def children(pid: int) -> list[int]:
    found: list[int] = []
    # The process, or one thread of it, may end at any point.
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (task / "children").read_text().split())
    return found


def _start_time(pid: int) -> str | None:
    """Return when the process started, or None once it has ended, even if it is still a zombie."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]

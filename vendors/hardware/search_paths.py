"""Finds the folders in which a system keeps its libraries and programs. Each is a path inside `root`."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from gpuyard.vendors.hardware.host import list_names, read_text, resolve

_MAX_CACHE_BYTES = 16 * 2**20
_MAX_INCLUDED_FILES = 256
# Login shells and systemd take the search paths from these.
_ENVIRONMENT_FILES = (
    "/proc/1/environ",
    "/etc/environment",
    "/etc/environment.d/*",
    "/etc/set-environment",
    "/etc/profile",
    "/etc/profile.env",
    "/etc/profile.d/*",
    "/etc/login.defs",
)
_UNIT_FOLDERS = ("/etc/systemd/system", "/run/systemd/system", "/usr/lib/systemd/system")
_ABSOLUTE_PATH = re.compile(r"(?<![\w}$/.~)])/[\w.+/@-]+")

_MAX_DEPTH = 6
_MAX_ENTRIES = 100_000
_WITHOUT_BINARIES = re.compile(r"share|include|src|modules|firmware|node_modules|python[0-9.]*|tmp|var")


def loader_folders(root: Path, library: re.Pattern[str]) -> list[str]:
    """Return the folders where ld.so.cache has a matching library, then those that ld.so searches."""
    cached = []
    with suppress(OSError), (resolve(root, "/etc/ld.so.cache") or root).open("rb") as file:
        cached = os.fsdecode(file.read(_MAX_CACHE_BYTES)).split("\0")
    paths = (entry.rpartition("/") for entry in cached if entry.startswith("/"))
    return [
        *(folder for folder, _, name in paths if library.match(name)),
        *_configured_folders(root),
        *_variable(root, "LD_LIBRARY_PATH"),
    ]


def program_folders(root: Path, services: str) -> list[str]:
    """Return the folders on PATH, and those of the programs that matching systemd units run."""
    units = (text for folder in _UNIT_FOLDERS for text in _texts(root, f"{folder}/{services}"))
    commands = (path for text in units for path in re.findall(r"(?m)^\s*Exec\w+\s*=[\s\"@:+!-]*(/\S+)", text))
    return [*_variable(root, "PATH"), *(str(PurePosixPath(path).parent) for path in commands)]


def matching(root: Path, pattern: str) -> list[str]:
    """Expand a glob pattern inside `root`. Only the last part of `pattern` may have wildcards."""
    folder, _, wanted = pattern.rpartition("/")
    if not re.search(r"[*?[]", wanted):
        return [pattern]
    real = resolve(root, folder)
    names = list_names(real) if real else []
    return [f"{folder}/{name}" for name in names if fnmatchcase(name, wanted)]


def folders_with(root: Path, tops: Iterable[str], is_wanted: Callable[[str], bool]) -> list[str]:
    """Look through the trees under `tops` for files by name, nearest first, with limits on depth and size.

    The agent runs what is found, so it enters no folder that another user owns or that anyone may write to.
    """
    level = [str(real) for top in tops if (real := resolve(root, top))]
    found = []
    budget = _MAX_ENTRIES
    for _ in range(_MAX_DEPTH):
        deeper = []
        for folder in level:
            entries = _trusted_entries(folder) if budget > 0 else []
            budget -= len(entries)
            if any(is_wanted(entry.name) for entry in entries):
                found.append(f"/{Path(folder).relative_to(root)}")
            deeper += [
                entry.path
                for entry in entries
                if entry.is_dir(follow_symlinks=False) and not _WITHOUT_BINARIES.fullmatch(entry.name)
            ]
        level = sorted(deeper)
    return found


def _trusted_entries(folder: str) -> list[os.DirEntry[str]]:
    with suppress(OSError):
        status = Path(folder).stat()
        if status.st_uid in (0, os.geteuid()) and not status.st_mode & stat.S_IWOTH:
            return list(os.scandir(folder))
    return []


def _configured_folders(root: Path) -> Iterator[str]:
    """Yield the folders that /etc/ld.so.conf and the files which it includes name."""
    files = ["/etc/ld.so.conf"]
    for name in files:  # The list grows as files include others.
        for line in "".join(_texts(root, name)).splitlines():
            words = line.partition("#")[0].split()
            if words[:1] == ["include"]:
                patterns = (str(PurePosixPath(name).parent / word) for word in words[1:])
                included = [path for pattern in patterns for path in matching(root, pattern)]
                files += [path for path in included if path not in files][: _MAX_INCLUDED_FILES - len(files)]
            else:
                yield from (word for word in words if word.startswith("/"))


def _variable(root: Path, name: str) -> Iterator[str]:
    """Yield the folders that the system assigns to a variable such as PATH.

    No shell is run, so only the absolute paths that an assignment spells out count.
    """
    texts = (text for pattern in _ENVIRONMENT_FILES for text in _texts(root, pattern))
    for text in texts:
        for value in re.findall(rf"(?m)^[^#\n]*?\b{name}=(.*)", text.replace("\0", "\n")):
            yield from _ABSOLUTE_PATH.findall(value.partition("#")[0])


def _texts(root: Path, pattern: str) -> Iterator[str]:
    paths = (resolve(root, name) for name in matching(root, pattern))
    return ((read_text(path) or "").removeprefix("\ufeff") for path in paths if path and path.is_file())

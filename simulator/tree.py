"""Describes a file tree as data, and updates a folder from one such tree to the next."""

import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class File:
    content: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class Link:
    target: str
    generation: int = 0
    """A link of another generation is made anew, even with the same target."""


@dataclass(frozen=True)
class CharacterDevice:
    major: int
    minor: int
    mode: int = 0o666


@dataclass(frozen=True)
class Socket:
    """A socket file on which nothing listens."""


Entry = File | Link | CharacterDevice | Socket
Tree = dict[str, Entry]


def text(value: object) -> File:
    return File(f"{value}\n".encode())


def link(path: str, target: str, generation: int = 0) -> Tree:
    """Return a link that is relative, as in sysfs, so that the host's folder can be anywhere."""
    return {path: Link(os.path.relpath(f"/{target}", Path("/", path).parent), generation)}


def update(root: Path, old: Tree, new: Tree, old_links: Path) -> None:
    """Change `root` from `old` to `new`.

    Links are removed first and created last, so that a reader who follows one finds the whole device.
    """
    for name in old:
        if isinstance(old[name], Link) and old[name] != new.get(name):
            # Sysfs never gives a new link an old one's inode number. Keeping the old one ensures that.
            old_links.mkdir(exist_ok=True)
            with suppress(OSError):
                os.link(root / name, old_links / str(time.time_ns()), follow_symlinks=False)
    for name in sorted(old.keys() - new.keys(), key=lambda name: not isinstance(old[name], Link)):
        (root / name).unlink(missing_ok=True)
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (root / folder).rmdir()
    for name in sorted(new, key=lambda name: (isinstance(new[name], Link), name.startswith("sys/bus/"))):
        if new[name] != old.get(name):
            _write(root / name, new[name])


def _write(path: Path, entry: Entry) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    temporary.unlink(missing_ok=True)
    if isinstance(entry, Link):
        temporary.symlink_to(entry.target)
    elif isinstance(entry, Socket):
        os.mknod(temporary, stat.S_IFSOCK | 0o777)
    else:
        if isinstance(entry, File):
            temporary.write_bytes(entry.content)
        else:
            try:
                os.mknod(temporary, stat.S_IFCHR, os.makedev(entry.major, entry.minor))
            # Only root may create a device node. Nothing depends on more than its name.
            except PermissionError:
                temporary.touch()
        temporary.chmod(entry.mode)
    temporary.replace(path)

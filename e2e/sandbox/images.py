"""Assembles container images from the unpacked packages, since the sandbox has no registry."""

import hashlib
import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from e2e.sandbox import programs
from e2e.sandbox.programs import ARCHITECTURE, CONDA, DEBIAN

_AMD64 = ARCHITECTURE == "x86_64"
_LOADER = "lib64/ld-linux-x86-64.so.2" if _AMD64 else "lib/ld-linux-aarch64.so.1"


@dataclass(frozen=True)
class Image:
    """An image that holds BusyBox and `files`, which are keyed by their paths in the image."""

    name: str
    files: Mapping[str, Path] = field(default_factory=dict)
    entrypoint: Sequence[str] = ()

    def with_file(self, name: str, source: Path) -> "Image":
        return Image(self.name, {**self.files, name: source})


def _with_glibc(name: str, source: Path, folder: str) -> Image:
    """Return an image with a distribution's own dynamic loader, which decides where libraries are found."""
    return Image(name, {_LOADER: source / Path(_LOADER).name, f"{folder}/libc.so.6": source / "libc.so.6"})


_MULTIARCH = f"usr/lib/{ARCHITECTURE}-linux-gnu"

BUSYBOX = Image("busybox:1.37")
DEBIAN_STYLE = _with_glibc("debian-style:test", DEBIAN / _MULTIARCH, _MULTIARCH)
RHEL_STYLE = _with_glibc(
    "rhel-style:test", CONDA / f"{ARCHITECTURE}-conda-linux-gnu/sysroot/lib64", "usr/lib64"
)


def archive(image: Image, folder: Path) -> Path:
    """Write an archive of `image` into `folder`, and return its path."""
    busybox = programs.find("busybox")
    files = {name: source.read_bytes() for name, source in {"bin/busybox": busybox, **image.files}.items()}
    applets = {
        f"bin/{name}": "busybox" for name in programs.run(busybox, "--list").split() if name != "busybox"
    }
    layer = folder / "layer.tar"
    layer.write_bytes(_tar(files, applets))
    return save({image.name: [layer]}, folder / "image.tar", image.entrypoint)


def save(layers: Mapping[str, Sequence[Path]], path: Path, entrypoint: Sequence[str] = ()) -> Path:
    """Write what `docker save` would for these images. `layers` has the layers of each image by its name."""
    digests = {}
    for layer in {layer for stack in layers.values() for layer in stack}:
        with layer.open("rb") as file:
            digests[layer] = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    documents = {}
    manifest = []
    for number, (name, stack) in enumerate(layers.items()):
        config = {
            "architecture": "amd64" if _AMD64 else "arm64",
            "os": "linux",
            # This default command lets BusyBox serve as the pause image too.
            "config": {"Env": ["PATH=/bin:/usr/bin"], "Cmd": ["sleep", "infinity"], "Entrypoint": entrypoint},
            "rootfs": {"type": "layers", "diff_ids": [digests[layer] for layer in stack]},
        }
        documents[f"{number}.json"] = json.dumps(config).encode()
        names = [layer.name for layer in stack]
        manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": names})
    path.write_bytes(_tar(documents | {"manifest.json": json.dumps(manifest).encode()}, {}))
    with tarfile.open(path, "a") as tar:
        for layer in digests:
            tar.add(layer, layer.name)
    return path


def overlay(base: Path, name: str, files: Mapping[str, Path], env: Sequence[str], folder: Path) -> Path:
    """Write an OCI archive of the image in `base` with one more layer, and return its path.

    The archive omits the layers of `base`, so the node must have loaded that image already.
    """
    blobs: dict[str, bytes] = {}

    def described(kind: str, digest: str, size: int) -> dict[str, object]:
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": size}

    def blob(kind: str, content: bytes) -> dict[str, object]:
        digest = hashlib.sha256(content).hexdigest()
        blobs[f"blobs/sha256/{digest}"] = content
        return described(kind, f"sha256:{digest}", len(content))

    with tarfile.open(base) as tar:
        (listed,) = json.load(tar.extractfile("manifest.json") or io.BytesIO())
        config = json.load(tar.extractfile(listed["Config"]) or io.BytesIO())
        sizes = [tar.getmember(layer).size for layer in listed["Layers"]]
    digests = config["rootfs"]["diff_ids"]
    layers = [described("layer.v1.tar", digest, size) for digest, size in zip(digests, sizes, strict=True)]
    layers.append(blob("layer.v1.tar", _tar({path: file.read_bytes() for path, file in files.items()}, {})))
    digests.append(layers[-1]["digest"])
    config["config"]["Env"] += env
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": layers,
    }
    named = blob("manifest.v1+json", json.dumps(manifest).encode()) | {
        "annotations": {"io.containerd.image.name": name}
    }
    documents = {
        "oci-layout": {"imageLayoutVersion": "1.0.0"},
        "index.json": {"schemaVersion": 2, "manifests": [named]},
    }
    encoded = {key: json.dumps(document).encode() for key, document in documents.items()}
    path = folder / "image.tar"
    path.write_bytes(_tar(blobs | encoded, {}))
    return path


def _tar(files: Mapping[str, bytes], links: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            entry.mode = 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type = tarfile.SYMTYPE
            entry.linkname = target
            tar.addfile(entry)
    return buffer.getvalue()

"""A ClusterPolicy's `runtime` section."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.fields import HostPath, Image, Labels, Model, Name, cel_rule, schema_extensions


class RuntimePaths(Model):
    config: HostPath | None = None
    """The path on the node of the runtime's configuration file, if it is not the usual one."""
    socket: HostPath | None = None
    """The path on the node of the runtime's socket, if it is not the usual one."""


class Runtime(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            *(
                cel_rule(f"!self.{name} || self.?toolkitImage.orValue('') != ''", "needs toolkitImage", name)
                for name in ("setAsDefault", "legacyHook")
            )
        )
    )

    configure: Annotated[
        list[Literal["containerd", "crio", "docker"]],
        Field(max_length=3, json_schema_extra={"x-kubernetes-list-type": "set"}),
    ] = Field([])
    """The container runtimes in which gpuyard turns CDI on, on the GPU nodes that run them. If this is unset,
    gpuyard only checks that CDI is on.
    """
    node_selector: Labels = Field({})
    """Configure the container runtimes only on the nodes that have these labels."""
    runtime_classes: Annotated[
        list[Name], Field(max_length=16, json_schema_extra={"x-kubernetes-list-type": "set"})
    ] = Field(["nvidia", "nvidia-cdi", "nvidia-legacy"])
    """The RuntimeClasses that gpuyard creates where they are absent, so that pods which name them run with no
    container toolkit. Their handler is `runc` or `crun`. Leave a name out to create that class yourself.
    """
    toolkit_image: Image | None = None
    """The image of NVIDIA's container toolkit. If this is set, the runtimes get the handlers `nvidia`,
    `nvidia-cdi` and `nvidia-legacy`, and the RuntimeClasses of those names lead to them.
    """
    toolkit_dir: HostPath = "/usr/local/nvidia"
    """The directory on the node in whose subdirectory `toolkit` the container toolkit is installed."""
    set_as_default: bool = False
    """Make `nvidia` the container runtime's default handler. This needs `toolkitImage`."""
    legacy_hook: bool = False
    """Install the container toolkit's prestart hook for CRI-O. This needs `toolkitImage`."""
    containerd: RuntimePaths = RuntimePaths()
    """Where containerd's configuration file and socket are on the nodes."""
    crio: RuntimePaths = RuntimePaths()
    """Where CRI-O's configuration file and socket are on the nodes."""
    docker: RuntimePaths = RuntimePaths()
    """Where Docker's configuration file and socket are on the nodes."""

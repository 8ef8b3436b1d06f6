"""A ClusterPolicy's `validation` and `runtime` sections."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from gpuyard.api.fields import HostPath, Image, Labels, Model, cel_rule, schema_extensions


class RuntimePaths(Model):
    config: HostPath | None = None
    """The file that is edited, if it is not the usual one."""
    socket: HostPath | None = None
    """The same for its socket."""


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
    """Turn CDI on in those of these that run on a GPU node. Unset only checks it."""
    node_selector: Labels = Field({})
    """Only on these nodes."""
    toolkit_image: Image | None = None
    """NVIDIA's container toolkit. With it, the runtimes get the handlers and RuntimeClasses `nvidia`,
    `nvidia-cdi` and `nvidia-legacy`."""
    toolkit_dir: HostPath = "/usr/local/nvidia"
    """It is installed in `toolkit` under this."""
    set_as_default: bool = False
    """Make `nvidia` the default handler."""
    legacy_hook: bool = False
    """Give CRI-O the toolkit's prestart hook."""
    containerd: RuntimePaths = RuntimePaths()
    crio: RuntimePaths = RuntimePaths()
    docker: RuntimePaths = RuntimePaths()

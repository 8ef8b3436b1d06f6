"""An out-of-tree Intel driver, for Kernel Module Management to load."""

from typing import Annotated

from pydantic import ConfigDict, Field

from gpuyard.api.fields import (
    LabelValue,
    Model,
    Reference,
    Seconds,
    Text,
    cel_rule,
    image_pattern,
    schema_extensions,
)

_KernelImage = Annotated[
    str,
    Field(
        max_length=512,
        pattern="^(" + image_pattern(r"\$[A-Za-z_]+|\$\{[A-Za-z_]+\}", pinned=True) + "|)$",
    ),
]


class RegistryTls(Model):
    insecure: bool | None = None
    """Use plain HTTP."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """Trust any certificate."""


class BuildArgument(Model):
    name: Text
    value: str = Field(max_length=4096)


class Build(Model):
    dockerfile_config_map: Reference
    """With the key `dockerfile`."""
    build_args: list[BuildArgument] = Field([], max_length=64)
    """For the Dockerfile."""
    secrets: list[Reference] = Field([], max_length=16)
    """For the build, not for the registry."""


class KernelMapping(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "self.?containerImage.orValue('') != '' || has(self.build)",
                "set containerImage, build or both",
            )
        )
    )

    # An expression that does not compile makes the rule fail.
    regexp: str = Field(
        min_length=1,
        max_length=1024,
        json_schema_extra=schema_extensions(
            cel_rule("''.matches(self) in [true, false]", "must be an RE2 expression")
        ),
    )
    """The kernel versions that this is for."""
    container_image: _KernelImage | None = None
    """With a tag or digest. It may hold `$VARIABLE` or `${VARIABLE}`."""
    build: Build | None = None
    """How to build the image in the cluster."""
    in_tree_modules_to_remove: list[Text] = Field([], max_length=32)
    """Unloaded first."""
    registry_tls: RegistryTls | None = Field(None, alias="registryTLS")
    """For this mapping's registry."""


class KernelModule(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "size(self.?modulesLoadingOrder.orValue([])) == 0 || "
                "size(self.modulesLoadingOrder) > 1 && self.modulesLoadingOrder[0] == self.moduleName",
                "must name at least two modules, and moduleName first",
                "modulesLoadingOrder",
            )
        )
    )

    module_name: Text = "xe"
    """The module to load."""
    kernel_mappings: list[KernelMapping] = Field(min_length=1, max_length=64)
    """Which image serves which kernels."""
    modules_loading_order: list[Text] = Field(
        [], max_length=32, json_schema_extra={"x-kubernetes-list-type": "set"}
    )
    """The module, then those that it needs."""
    firmware_path: Annotated[str, Field(max_length=1024)] | None = None
    """A folder in the image."""
    registry_tls: RegistryTls | None = Field(None, alias="registryTLS")
    """For every mapping's registry."""
    version: LabelValue | None = None
    """With it, a node changes its driver only once it has this as `gpuyard.dev/kernel-module-version`."""
    timeout_seconds: Annotated[Seconds, Field(ge=1)] = 1800
    """For KMM to unload a node's old driver, and to build and load the new one. Then the node fails."""

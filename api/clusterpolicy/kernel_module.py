"""A ClusterPolicy's `kernelModule` section: an out-of-tree driver that Kernel Module Management loads."""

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
    """Connect to the registry over plain HTTP."""
    insecure_skip_tls_verify: bool | None = Field(None, alias="insecureSkipTLSVerify")
    """Do not verify the registry's certificate."""


class BuildArgument(Model):
    name: Text
    """The name of an `ARG` in the Dockerfile."""
    value: str = Field(max_length=4096)
    """The value of the build argument."""


class Build(Model):
    dockerfile_config_map: Reference
    """A ConfigMap that has the Dockerfile under the key `dockerfile`."""
    build_args: list[BuildArgument] = Field([], max_length=64)
    """The build arguments that are passed to the Dockerfile."""
    secrets: list[Reference] = Field([], max_length=16)
    """Secrets that are available during the build. They are not used to log in to the registry."""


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
    """An RE2 regular expression for the kernel versions that this mapping applies to."""
    container_image: _KernelImage | None = None
    """The image that holds the module, with a tag or a digest. It may contain variables of Kernel Module
    Management, as `$VARIABLE` or `${VARIABLE}`.
    """
    build: Build | None = None
    """How Kernel Module Management builds the module's image in the cluster."""
    in_tree_modules_to_remove: list[Text] = Field([], max_length=32)
    """In-tree kernel modules that are unloaded before the module is loaded."""
    registry_tls: RegistryTls | None = Field(None, alias="registryTLS")
    """The TLS settings for the registry of this mapping's image."""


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
    """The name of the kernel module to load."""
    kernel_mappings: list[KernelMapping] = Field(min_length=1, max_length=64)
    """Which image provides the module for which kernel versions."""
    modules_loading_order: list[Text] = Field(
        [], max_length=32, json_schema_extra={"x-kubernetes-list-type": "set"}
    )
    """The module in `moduleName`, followed by the modules that it depends on."""
    firmware_path: Annotated[str, Field(max_length=1024)] | None = None
    """The directory in the image that holds the module's firmware."""
    registry_tls: RegistryTls | None = Field(None, alias="registryTLS")
    """The TLS settings for the registries of all kernel mappings."""
    version: LabelValue | None = None
    """If this is set, a node changes its driver only once its label `gpuyard.dev/kernel-module-version` has
    this value.
    """
    timeout_seconds: Annotated[Seconds, Field(ge=1)] = 1800
    """How long Kernel Module Management may take to unload a node's old driver, and to build and load the new
    one. After that, the node's maintenance fails.
    """

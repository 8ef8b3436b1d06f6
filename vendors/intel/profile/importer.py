"""Converts the ClusterPolicy of Intel's operator.

gpuyard's policy has the same fields, but some of them act in more cases. Those are left out where they would
change what the cluster does: in the other mode, with a feature that is off, or on another vendor's GPUs.
"""

from collections.abc import Sequence

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.api.modes import MODE_LABEL, Mode
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.credentials import holds_credential
from gpuyard.vendors.importing.document import Document, DocumentKind
from gpuyard.vendors.intel.profile.operator_policy import read_spec, without_defaults

_API_VERSION = "intel.com/v1alpha1"
_POLICY = DocumentKind(_API_VERSION, "ClusterPolicy", "clusterpolicies")
_MAINTENANCE_KINDS = (
    DocumentKind(_API_VERSION, "GPUFirmwareUpdate", "gpufirmwareupdates"),
    DocumentKind(_API_VERSION, "GPURecoveryPlan", "gpurecoveryplans"),
)
_IMAGES = {Mode.DP: ("plugin", "levelzero"), Mode.DRA: ("image",)}
_ALL_VENDORS = "it would apply to the other vendor's GPUs too"


class IntelImporter:
    kinds: Sequence[DocumentKind] = (_POLICY, *_MAINTENANCE_KINDS)

    def recognizes(self, document: Document) -> bool:
        return any(map(document.is_a, self.kinds))

    def convert(self, documents: Sequence[Document], conversion: Conversion) -> None:
        policies = [document for document in documents if document.is_a(_POLICY)]
        for other in policies[1:]:
            if other.spec != policies[0].spec:
                raise GpuyardError(
                    f"{policies[0].title} and {other.title} differ, and gpuyard has one policy for the "
                    "cluster; give only one of them with -f"
                )
        if policies:
            _PolicyConverter(policies[0], conversion).convert()
        for document in documents:
            if document not in policies:
                reason = f"it would act on the GPUs again; write gpuyard's own {document.kind} if you need it"
                conversion.omit(document, "spec", reason)


class _PolicyConverter:
    def __init__(self, document: Document, conversion: Conversion) -> None:
        self._document = document
        self._conversion = conversion
        reason = "no release of Intel's operator that gpuyard knows has this field"
        self._spec = read_spec(document, lambda path: conversion.omit(document, path, reason))

    def convert(self) -> None:
        mode = self._conversion.mode = self._take_mode()
        self._convert_health(mode)
        self._spec = without_defaults(self._spec)
        self._convert_plugins(mode)
        self._convert_monitoring()
        self._convert_kueue()
        if len(self._conversion.vendors) > 1:
            self._keep_off_other_vendors()
        self._convert_kernel_module()
        if secret := self._spec.get("pullSecret", {}).get("name"):
            self._conversion.secrets.add(secret)
        self._conversion.spec |= without_defaults(self._spec)

    def _take_mode(self) -> Mode | None:
        """The base of Intel's Kustomize samples has no mode."""
        mode = self._spec.pop("resourceRegistration", None)
        if mode not in (None, *_IMAGES):
            raise GpuyardError(f"{self._document.title}: spec.resourceRegistration must be dp or dra")
        return Mode(mode) if mode else None

    def _convert_health(self, mode: Mode | None) -> None:
        """Release 0.3 removed `dra.deviceTaints`, and taints whenever `health` is set."""
        taints = self._spec.get("dra", {}).pop("deviceTaints", None)
        if mode is not Mode.DRA:
            return
        if taints is False:
            reason = "gpuyard always keeps new pods off an unhealthy GPU, and by default evicts none"
            self._conversion.omit(self._document, "spec.dra.deviceTaints", reason)
        elif self._document.spec.get("health") is not None:
            self._conversion.notes.append(
                "Intel's taint evicts the pods of an unhealthy GPU. gpuyard only keeps new pods off that "
                "GPU, unless you set health.evictPods."
            )

    def _convert_plugins(self, mode: Mode | None) -> None:
        for section, images in _IMAGES.items():
            is_active = mode in (None, section)
            for name in list(self._spec.get(section, {})):
                if is_active and name in images:
                    self._omit(f"{section}.{name}", "gpuyard's agent replaces the component of this image")
                elif not is_active and name in (*images, "logLevel"):
                    del self._spec[section][name]  # Intel's webhook and chart fill these in for both modes.
                elif not is_active:
                    self._omit(f"{section}.{name}", f"it has no effect under Intel's operator in {mode} mode")
        if {"allowIDs", "denyIDs"} <= self._spec.get("dp", {}).keys():
            raise GpuyardError(f"{self._document.title}: spec.dp has both allowIDs and denyIDs")
        if self._spec.get("dra", {}).get("manageBinding"):
            self._conversion.notes.append(
                "dra.manageBinding applies to every vendor's GPUs, and a GPU goes back from VFIO to its "
                "driver when its claim ends."
            )

    def _convert_monitoring(self) -> None:
        xpu = self._spec.get("xpu", {})
        if not self._spec.get("resourceMonitoring"):
            # Another vendor's settings may turn monitoring on, which must not deploy XPU Manager.
            for path in ("prometheusIntegration", "xpu.otlp", "xpu.configMapOverride"):
                self._omit(path, "it has no effect while resourceMonitoring is off")
            self._spec.pop("xpu", None)
            return
        if "image" not in xpu:
            reason = "XPU Manager is deployed only with xpu.image"
            for name in sorted(xpu.keys() - {"otlp"}):
                self._omit(f"xpu.{name}", reason)
            self._conversion.notes.append(
                f"{reason}. Without it, the agent serves the kernel's figures under XPU Manager's names."
            )
        if name := xpu.get("configMapOverride"):
            self._conversion.copy_config_map(name, self._document)
        if otlp := xpu.get("otlp"):
            self._convert_otlp(otlp)

    def _convert_otlp(self, otlp: Json) -> None:
        if len(otlp) > 1:
            raise GpuyardError(f"{self._document.title}: spec.xpu.otlp has both http and grpc")
        ((protocol, transport),) = otlp.items()
        headers = transport.get("headers", [])
        if holds_credential(transport.get("endpoint", "")) or not all(
            "valueFrom" in item for item in headers
        ):
            self._omit("xpu.otlp", "its credentials have to be in a Secret, which a header's valueFrom names")
            return
        tls = transport.get("tls", {})
        if protocol == "grpc" and tls.get("insecureSkipVerify"):
            reason = "gpuyard always verifies a gRPC server; give tls.ca, or use http"
            self._omit("xpu.otlp.grpc.tls.insecureSkipVerify", reason)
        if name := tls.get("ca", {}).get("name"):
            self._conversion.copy_config_map(name, self._document)
        references = [tls.get("clientCertSecret", {}), *(header["valueFrom"] for header in headers)]
        self._conversion.secrets.update(item["name"] for item in references if "name" in item)
        if len(self._conversion.vendors) > 1:
            self._conversion.notes.append("xpu.otlp receives the telemetry of every vendor's GPUs.")

    def _convert_kueue(self) -> None:
        if not self._spec.get("enableKueue"):
            self._spec.pop("kueue", None)  # Intel's chart writes its example queues in any case.
            return
        seen: list[Json] = []
        for index, cluster_queue in enumerate(self._spec.get("kueue", {}).get("equalResources", ())):
            kept = []
            for position, queue in enumerate(cluster_queue.get("localQueues", ())):
                if queue in seen:
                    path = f"spec.kueue.equalResources[{index}].localQueues[{position}]"
                    self._conversion.omit(self._document, path, "a LocalQueue can have only one ClusterQueue")
                else:
                    seen.append(queue)
                    kept.append(queue)
            cluster_queue["localQueues"] = kept
        self._conversion.notes.append(
            "gpuyard creates its Kueue queues once Intel's operator has deleted those of the same names. "
            "They share out every vendor's GPUs, and their flavor is gpuyard."
        )

    def _keep_off_other_vendors(self) -> None:
        for name in list(self._spec.get("health", {})):
            self._omit(f"health.{name}", f"{_ALL_VENDORS}; set it yourself if it suits both")
        self._omit("tolerations", "one agent serves both vendors, and by default it tolerates every taint")
        reason = f"{_ALL_VENDORS}; label the nodes to leave out with {MODE_LABEL}={Mode.NONE}"
        omitted = [self._omit(path, reason) for path in ("nodeSelector", "dp.affinity", "dra.affinity")]
        if omitted[0]:
            self._omit("kernelModule", "without nodeSelector, it would replace the driver on further nodes")

    def _convert_kernel_module(self) -> None:
        module = self._spec.get("kernelModule", {})
        builds = [mapping["build"] for mapping in module.get("kernelMappings", ()) if "build" in mapping]
        arguments = [argument for build in builds for argument in build.get("buildArgs", ())]
        if any(holds_credential(f"{item.get('name')}={item.get('value', '')}") for item in arguments):
            self._omit(
                "kernelModule", "a build argument seems to hold a credential; move it to build.secrets"
            )
            return
        for build in builds:
            if name := build.get("dockerfileConfigMap", {}).get("name"):
                self._conversion.copy_config_map(name, self._document)
            self._conversion.secrets.update(item["name"] for item in build.get("secrets", ()) if item)
        if module:
            self._conversion.notes.append(
                "Intel's operator and gpuyard each create a KMM Module for kernelModule. Deleting Intel's "
                "unloads the driver. Add that section only once Intel's policy has gone from drained nodes."
            )
        if "version" in module:
            self._conversion.notes.append(
                "kernelModule.version is compared with the node label gpuyard.dev/kernel-module-version, "
                "in place of KMM's own label."
            )

    def _omit(self, path: str, reason: str) -> bool:
        """Take a setting out of the spec and list it. Return whether the spec had it."""
        *parents, name = path.split(".")
        section = self._spec
        for parent in parents:
            section = section.get(parent, {})
        if name not in section:
            return False
        del section[name]
        self._conversion.omit(self._document, f"spec.{path}", reason)
        return True


IMPORTER = IntelImporter()

"""Fields of the policy that only shape an object which another program acts on."""

import asyncio

from gpuyard.controller.clusterpolicy.components import kmm, runtimes
from gpuyard.controller.export.credentials import resolve_destination
from gpuyard.domain.export_destinations import S3
from tests.controller.clusterpolicy.builders import snapshot, spec


def runtime_arguments(**settings):
    policy = spec(runtime={"configure": ["crio"], "toolkitImage": "toolkit:1", **settings})
    pods = [i["spec"]["template"]["spec"] for i in runtimes.plan(snapshot(policy)).objects if "spec" in i]
    return {flag for pod in pods for flag in pod["containers"][0]["args"]}


def test_set_as_default_makes_nvidia_the_runtimes_default_handler():
    assert runtime_arguments(setAsDefault=True) - runtime_arguments() == {"--default-handler=nvidia"}


def test_legacy_hook_installs_the_toolkits_hook():
    added = runtime_arguments(legacyHook=True) - runtime_arguments()
    assert added == {"--hook=/usr/local/nvidia/toolkit/nvidia-container-runtime-hook"}


def kmm_container(mapping, **settings):
    policy = spec(kernelModule={"kernelMappings": [{"regexp": ".*", **mapping}], **settings})
    (module,) = kmm.plan(snapshot(policy)).objects
    return module["spec"]["moduleLoader"]["container"]


def test_build_arguments_reach_kmm():
    build = {"dockerfileConfigMap": {"name": "xe"}, "buildArgs": [{"name": "BRANCH", "value": "main"}]}
    assert kmm_container({"build": build})["kernelMappings"][0]["build"] == build


def test_registry_tls_settings_reach_kmm_for_the_module_or_for_one_mapping():
    mapping = {"containerImage": "registry.example/xe:1", "registryTLS": {"insecure": True}}
    container = kmm_container(mapping, registryTLS={"insecureSkipTLSVerify": True})
    assert container["registryTLS"] == {"insecureSkipTLSVerify": True}
    assert container["kernelMappings"][0]["registryTLS"] == {"insecure": True}


def test_an_s3_exporter_writes_to_its_region_under_its_partition_pattern():
    s3 = {"bucket": "gpus", "region": "eu-north-1", "partitionPattern": "%Y/%m"}
    (exporter,) = spec(
        inventory={"exporters": [{"name": "lake", "type": "s3", "s3": s3}]}
    ).inventory.exporters
    # An exporter without credentials reads no Secret, and so needs no client.
    destination = asyncio.run(resolve_destination(None, "gpuyard", exporter))
    assert destination == S3("gpus", region="eu-north-1", partition_pattern="%Y/%m")

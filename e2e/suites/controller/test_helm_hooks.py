"""When the hooks act, and upgrades by Helm after a patch. With no kubelet, the hooks run as processes."""

import json

import pytest
import yaml

from e2e.sandbox import chart
from e2e.sandbox.daemon import FORKED
from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.manifests import policy

POLICY = f"{POLICIES}/default"
JOBS = "/apis/batch/v1/namespaces/gpuyard/jobs"
CONTROLLER = "/apis/apps/v1/namespaces/gpuyard/deployments/gpuyard-controller"
RELEASE = ("gpuyard", chart.CHART, "--set=controller.replicas=0", "--disable-openapi-validation")


def hooks(rendered):
    items = [item for item in yaml.load_all(rendered, yaml.CSafeLoader) if item]
    return [item for item in items if "helm.sh/hook" in item["metadata"].get("annotations", {})]


def job(rendered, when):
    (found,) = (
        item
        for item in hooks(rendered)
        if (item["kind"], item["metadata"]["annotations"]["helm.sh/hook"]) == ("Job", when)
    )
    return found


def run(cluster, job):
    """Run a hook's command as the administrator. The chart's suite runs the Jobs under their own."""
    (container,) = job["spec"]["template"]["spec"]["containers"]
    done = cluster.space.call(FORKED, *container["args"], f"--kubeconfig={cluster.kubeconfig}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_plain_rendering_has_no_hook(cluster):
    critical = "--set=controller.priorityClassName=system-cluster-critical"
    assert hooks(chart.render(critical)) == hooks(chart.render(critical, "--is-upgrade")) == []


def test_the_teardown_job_acts_only_if_a_program_that_runs_hooks_has_made_it(env):
    api = env.api
    teardown = job(chart.render(chart.WITH_HOOKS), "pre-delete")
    teardown["spec"]["suspend"] = True

    def acts(manager, **annotations):
        if not api.exists(POLICY):
            api.create(POLICIES, policy())
        metadata = teardown["metadata"] | {"annotations": annotations}
        api.create(JOBS, teardown | {"metadata": metadata}, fieldManager=manager)
        try:
            said = run(env.cluster, teardown)
        finally:
            api.delete(f"{JOBS}/gpuyard-teardown", propagationPolicy="Background")
        assert (f"was applied by {manager}," in said) == api.exists(POLICY)
        return not api.exists(POLICY)

    assert not any(map(acts, ("kubectl", "kustomize-controller", "embedding")))
    assert not acts("helm", **{"kubectl.kubernetes.io/last-applied-configuration": "{}"})
    assert all(map(acts, ("helm", "helm-controller", "argocd-application-controller")))

    def write_release(**annotations):
        deployment = {"apiVersion": "apps/v1", "kind": "Deployment"}
        deployment["metadata"] = {"name": "gpuyard-controller", "annotations": annotations}
        apply = ("apply", "--server-side", "--validate=false", "--field-manager=embedding", "-ngpuyard")
        env.cluster.kubectl(*apply, "--filename=-", input=json.dumps(deployment))

    env.callback(write_release)
    write_release(**{"meta.helm.sh/release-name": "gpuyard"})
    assert acts("embedding")


def test_an_upgrade_keeps_each_patch_unless_it_changes_that_value(env):
    cluster = env.cluster
    api = env.api
    env.callback(cluster.helm, "upgrade", *RELEASE, "--no-hooks", "--set=policy.create=false")

    def upgrade(**spec):
        """Upgrade the release, and return the fields that Helm's notes name as kept."""
        values = f"--set-json=policy.spec={json.dumps({'resourceRegistration': 'dra'} | spec)}"
        if api.exists(POLICY):
            flags = ("--is-upgrade", "--dry-run=server", "--show-only=templates/hooks.yaml")
            run(cluster, job(cluster.helm("template", *RELEASE, values, *flags), "pre-upgrade"))
        said = cluster.helm("upgrade", *RELEASE, values, "--no-hooks")
        # This cluster has no DRA extended resources, and the notes go by the mode that is really in force.
        assert ("will stay Pending" in said) == (live()["resourceRegistration"] == "dra"), said
        return [word.removeprefix("policy.spec.") for word in said.split() if word.startswith("policy.spec.")]

    def patch(path, spec):
        api.send("PATCH", path, {"spec": spec}, {"fieldManager": "kubectl-patch"})

    def live():
        return api.get(POLICY)["spec"]

    log, other = ({"name": name, "type": "stdout"} for name in ("log", "other"))
    web = {"name": "web", "type": "http", "http": {"endpoint": "https://assets.example"}}
    values = {"otlp": {"grpc": {"endpoint": "https://a.example"}}, "inventory": {"exporters": [web]}}
    upgrade(**values, logLevel=1, nodeSelector={"pool": "a"})
    patched = {
        "resourceRegistration": "dp",
        "disruption": {"paused": True},
        "logLevel": 3,
        "otlp": {"grpc": None, "http": {"endpoint": "https://b.example"}},
    }
    patch(POLICY, patched)
    patch(CONTROLLER, {"replicas": 3})
    # The patch has filled in the neighbours' defaults, and manages those too.
    assert live()["disruption"] == {"paused": True, "maxUnavailable": 1, "cooldownSeconds": 600}

    kept = upgrade(**values, logLevel=4, nodeSelector={"pool": "b"}, disruption={"maxUnavailable": "10%"})
    assert kept == ["otlp.grpc", "resourceRegistration"]
    assert api.get(CONTROLLER)["spec"]["replicas"] == 0
    spec = live()
    assert spec["disruption"] == {"paused": True, "maxUnavailable": "10%", "cooldownSeconds": 600}
    assert spec["resourceRegistration"] == "dp"
    assert spec["logLevel"] == 4
    assert spec["nodeSelector"] == {"pool": "b"}
    assert "grpc" not in spec["otlp"]
    assert spec["otlp"]["http"]["endpoint"] == "https://b.example"

    patch(POLICY, {"inventory": {"exporters": [log]}})
    assert upgrade(**values, resourceRegistration="none") == ["inventory.exporters", "otlp.grpc"]
    spec = live()
    assert spec["disruption"] == {"paused": True, "maxUnavailable": 1, "cooldownSeconds": 600}
    assert spec["resourceRegistration"] == "none"
    assert "nodeSelector" not in spec
    assert spec["inventory"]["exporters"] == [log]

    assert upgrade(inventory={"exporters": [other]}) == []
    assert live()["inventory"]["exporters"] == [other]
    assert live()["resourceRegistration"] == "dra"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("teardown", "--job=gpuyard-teardown"), "is not NAMESPACE/NAME"),
        (("pre-upgrade", "--namespace=gpuyard", '--changed-fields=["logLevel"]'), "give a list such as"),
    ],
)
def test_a_hook_names_the_flag_that_it_cannot_read(cluster, arguments, said):
    done = cluster.space.call(FORKED, *arguments, f"--kubeconfig={cluster.kubeconfig}")
    assert done.returncode == 2
    assert said in done.stderr

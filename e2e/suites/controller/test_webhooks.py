"""Every kind that the controller makes, under a webhook that changes it."""

import base64
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from e2e.sandbox.kubeapi import POLICIES
from e2e.sandbox.peer_crds import ALL_PEER_CRDS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.scenario import Scenario
from gpuyard.controller.cache import managed_kinds
from tests.support.policies import INTEL_POLICY_SPEC

HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
LABEL = "app.kubernetes.io/managed-by"


class Relabeller(ThreadingHTTPServer):
    """A mutating webhook that overwrites one of our labels with its own name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls = 0
        authority = trustme.CA()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(tls)
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE", "UPDATE"]}
        self.hook = {
            "name": "relabeller.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "objectSelector": {"matchLabels": {LABEL: "gpuyard"}},
            "rules": [rule | {"resources": [kind.plural for kind in managed_kinds.MANAGED_KINDS]}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{self.server_port}",
                "caBundle": base64.b64encode(authority.cert_pem.bytes()).decode(),
            },
        }

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls += 1
        patch = [{"op": "add", "path": f"/metadata/labels/{LABEL.replace('/', '~1')}", "value": "webhook"}]
        review["response"] = {
            "uid": review.pop("request")["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())

    def log_message(self, *_):
        pass


class TestMutatingWebhook(Scenario):
    def labelled(self, value):
        return [
            (kind, item["metadata"])
            for kind in managed_kinds.MANAGED_KINDS
            for item in self.env.api.get(kind.path(), labelSelector=f"{LABEL}={value}")["items"]
        ]

    def is_called(self):
        trial = {"metadata": {"name": "trial", "labels": {LABEL: "gpuyard"}}}
        made = self.env.api.create("/api/v1/namespaces/default/configmaps", trial, dryRun="All")
        return made["metadata"]["labels"][LABEL] == "webhook"

    def test_the_controller_does_not_fight_it(self, env):
        self.env = env

        def reconciles():
            lines = env.controller.daemon.get("/metrics").text.splitlines()
            return next(
                float(line.split()[1])
                for line in lines
                if "controller_reconcile" in line and "_count " in line
            )

        def is_quiet():
            calls = self.webhook.calls
            before = reconciles()
            until("three reconciles", lambda: reconciles() >= before + 3)
            return self.webhook.calls == calls

        env.install_peer_crds(*ALL_PEER_CRDS)
        env.add_node_object("node", INTEL_POLICY_SPEC["nodeSelector"])
        env.add_slice("node", 2)
        self.webhook = env.enter_context(Relabeller())
        env.add_object(HOOKS, "relabeller", webhooks=[self.webhook.hook])
        until("the webhook", self.is_called)
        env.controller.start(
            "--resync-interval=0.5", "--namespace-labels=resource.kubernetes.io/admin-access=true"
        )
        switches = dict.fromkeys(("useNFDLabeling", "prometheusIntegration", "enableKueue"), True)
        module = {"kernelModule": {"kernelMappings": [{"regexp": ".*", "containerImage": "xe:1"}]}}
        env.controller.create_policy(
            **INTEL_POLICY_SPEC | switches | module,
            runtime={"configure": ["containerd"], "toolkitImage": "toolkit"},
        )
        until_equal(
            lambda: set(managed_kinds.MANAGED_KINDS) - {kind for kind, _ in self.labelled("webhook")}, set()
        )
        until("the writes to end", is_quiet)

    def test_an_edit_of_any_kind_is_still_repaired(self, env):
        env.api.delete(f"{HOOKS}/relabeller")
        until("it to go", lambda: not self.is_called())
        made = self.labelled("webhook")
        for kind, metadata in made:
            path = kind.path(metadata.get("namespace"), metadata["name"])
            env.api.patch(path, {"metadata": {"labels": {LABEL: "edited"}}})
        until_equal(
            lambda: (
                {each["uid"] for _, each in self.labelled("gpuyard")} >= {each["uid"] for _, each in made}
            ),
            True,
        )

    def test_every_kind_is_still_removed(self, env):
        env.api.delete(f"{POLICIES}/default")
        env.api.delete("/api/v1/nodes/node")
        until_equal(lambda: self.labelled("gpuyard"), [])

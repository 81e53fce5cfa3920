"""A stand-in for OpenShift's restricted-v2 constraint, as an admission webhook."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ASSIGNED_USER = 1000680000


class Handler(BaseHTTPRequestHandler):
    """Gives each container the namespace's user, and refuses another user or a capability."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        spec, allowed = review["request"]["object"]["spec"], True
        for container in spec["containers"] + spec.get("initContainers", []):
            context = container.setdefault("securityContext", {})
            context.setdefault("runAsNonRoot", True)
            allowed &= context.setdefault("runAsUser", ASSIGNED_USER) == ASSIGNED_USER
            allowed &= not context.get("capabilities", {}).get("add")
        patch = json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode()
        review["response"] = {"uid": review.pop("request")["uid"], "allowed": allowed}
        review["response"] |= {"patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())


@contextmanager
def assigned_users(ns):
    plane, context = ns.plane, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.certificate, plane.directory / "tls.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        webhook = {
            "name": "users.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}},
            "rules": [rule | {"operations": ["CREATE"]}],
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}",
                "caBundle": base64.b64encode(plane.certificate.read_bytes()).decode(),
            },
        }
        # The name puts it before Piton's webhook, as OpenShift's own admission is.
        body = {"metadata": {"name": "assign-users"}, "webhooks": [webhook]}
        path = "apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
        plane.request("POST", path, body)
        try:
            yield
        finally:
            plane.request("DELETE", f"{path}/assign-users")
            server.shutdown()

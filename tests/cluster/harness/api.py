"""Reads from the API server. Tests poll, and starting kubectl each time would starve the pods."""

import base64
import json
import ssl
import tempfile

import urllib3

from tests.cluster.harness.shell import ClusterError, run

GROUPS = {
    "cronjobs": "apis/batch/v1",
    "deployments": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "workloads": "apis/kueue.x-k8s.io/v1beta2",
    "trainingjobs": "apis/piton.dev/v1alpha1",
}


class Api:
    def __init__(self):
        config = json.loads(run("kubectl", "config", "view", "--raw", "--flatten", "-o=json"))
        server, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        authority = base64.b64decode(server["certificate-authority-data"]).decode()
        context = ssl.create_default_context(cadata=authority)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with tempfile.NamedTemporaryFile(buffering=0) as identity:
            identity.write(base64.b64decode(user["client-certificate-data"]))
            identity.write(base64.b64decode(user["client-key-data"]))
            context.load_cert_chain(identity.name)
        self._server = server["server"]
        # The retries carry a reader across a restart of the API server.
        retries = urllib3.Retry(total=60, backoff_factor=0.2, backoff_max=2, status_forcelist=[503])
        self._pool = urllib3.PoolManager(ssl_context=context, retries=retries, timeout=60)

    def request(self, namespace, plural, path="", **query):
        group = GROUPS.get(plural, "api/v1")
        url = f"{self._server}/{group}/namespaces/{namespace}/{plural}/{path}".rstrip("/")
        return self._pool.request("GET", url, fields=query)

    def dry_run(self, namespace, plural, body):
        """The answer's text, whether the object is admitted or not."""
        url = f"{self._server}/api/v1/namespaces/{namespace}/{plural}?dryRun=All"
        return self._pool.request("POST", url, json=body).data.decode()

    def read(self, namespace, plural, name="", **query):
        """The object or list, or None if there is none."""
        response = self.request(namespace, plural, name, **query)
        if response.status == 404:
            return None
        if response.status != 200:
            raise ClusterError(f"reading {plural} {name}: {response.data.decode()}")
        return response.json()

"""One test's own way to MinIO, so that it can have an outage while other tests run."""

from tests.cluster.harness.cluster import STORE_HOST
from tests.cluster.harness.namespace import SOME_CPU
from tests.cluster.harness.shell import HERE


class Link:
    def __init__(self, namespace):
        self._namespace = namespace
        container = {
            "name": "relay",
            "image": namespace.cluster.image,
            "command": ["python", "-c", (HERE / "relay.py").read_text(), STORE_HOST],
            "resources": SOME_CPU,
        }
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        namespace.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "link"}, "spec": spec}
        )
        namespace.wait(lambda: namespace.get("pods", "link")["status"]["phase"] == "Running")
        self.endpoint = f"http://{namespace.get('pods', 'link')['status']['podIP']}:9000"
        self.restore()

    def cut(self):
        """Resets open connections and refuses new ones."""
        self._set("down")

    def hang(self):
        """Accepts connections and passes nothing on."""
        self._set("hang")

    def throttle(self, bytes_per_second):
        """Limits what flows to the store, over all connections."""
        self._set(bytes_per_second)

    def restore(self):
        self._set("up")

    def _set(self, mode):
        applied = f"grep -qsx {mode} /tmp/link.applied"
        self._namespace.exec("link", f"echo {mode} >/tmp/link; until {applied}; do sleep 0.1; done")

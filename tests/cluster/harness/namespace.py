"""One test's namespace and bucket."""

import json
import secrets
import textwrap

from piton.run import Journal
from tests.cluster.harness.cluster import CREDENTIALS
from tests.support.wait import until

PATIENCE = 420
"""Seconds. Many tests share two cores with the control plane."""
SOME_CPU = {"requests": {"cpu": "30m"}}
"""On a busy node, a container that requests no CPU gets next to none."""


class Namespace:
    """Has a Secret `s3`, and a bucket of the namespace's name."""

    def __init__(self, cluster, name=None):
        self.cluster = cluster
        self.name = self.bucket = name or f"test-{secrets.token_hex(4)}"

    def create(self):
        self.cluster.s3.make_bucket(self.bucket)
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}},
            self.secret("s3", CREDENTIALS),
        )
        self.wait(lambda: self.get("serviceaccounts", "default"))

    def delete(self):
        # Without their owners, and then without a grace period, the pods stop taking CPU at once.
        self.kubectl("delete", "namespace", self.name, "--wait=false", "--ignore-not-found")
        self.kubectl("delete", "pods", "--all", "--force", "--wait=false", check=False)
        force = {"x-minio-force-delete": "true"}
        self.cluster.s3._execute("DELETE", self.bucket, headers=force)

    # Making objects

    def secret(self, name, values):
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name},
            "stringData": values,
        }

    def url(self, run):
        return f"s3://{self.bucket}/{run}"

    def storage(self, run, **changes):
        return {
            "url": self.url(run),
            "endpoint": self.cluster.endpoint,
            "credentialsSecretRef": {"name": "s3"},
            **changes,
        }

    def template(self, script, *, container=None, **pod):
        """A pod template whose container `trainer` runs this Python source."""
        trainer = {
            "name": "trainer",
            "image": self.cluster.image,
            "command": ["python", "-c", textwrap.dedent(script)],
            "resources": SOME_CPU,
            **(container or {}),
        }
        return {"spec": {"containers": [trainer], "terminationGracePeriodSeconds": 5, **pod}}

    def job(self, name, script="", **spec):
        """A TrainingJob that runs `script` and stores /checkpoints at `url(name)`."""
        defaults = {
            "storage": self.storage(name),
            "checkpoints": {"path": "/checkpoints"},
            "template": self.template(script),
        }
        return {
            "apiVersion": "piton.dev/v1alpha1",
            "kind": "TrainingJob",
            "metadata": {"name": name},
            "spec": {key: value for key, value in (defaults | spec).items() if value is not None},
        }

    # Acting

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def apply(self, *objects, **options):
        stream = "\n".join(json.dumps(each) for each in objects)
        return self.kubectl("apply", "--filename=-", stdin=stream, **options)

    def exec(self, pod, shell_command, container=None):
        """By default in the pod's default container."""
        where = [f"--container={container}"] if container else []
        return self.kubectl("exec", pod, *where, "--", "sh", "-c", shell_command)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))

    def force_delete(self, pod):
        self.kubectl("delete", "pod", pod, "--force", "--grace-period=0")

    # Looking

    def get(self, plural, name):
        return self.cluster.api.read(self.name, plural, name)

    def list(self, plural, selector=""):
        return self.cluster.api.read(self.name, plural, labelSelector=selector)["items"]

    def status(self, job):
        return self.get("trainingjobs", job).get("status", {})

    def pods(self, job):
        """The names of a TrainingJob's pods, oldest first."""
        pods = [pod["metadata"] for pod in self.list("pods", f"piton.dev/job={job}")]
        return [pod["name"] for pod in sorted(pods, key=lambda pod: pod["creationTimestamp"])]

    def logs(self, pod, container="trainer"):
        """Empty until the container has started."""
        response = self.cluster.api.request(self.name, "pods", f"{pod}/log", container=container)
        return response.data.decode() if response.status == 200 else ""

    def describe(self, job):
        """What `kubectl describe` shows, without its line wrapping."""
        return " ".join(self.kubectl("describe", "trainingjob", job).split())

    def keys(self, prefix=""):
        listing = self.cluster.s3.list_objects(self.bucket, prefix, recursive=True)
        return [item.object_name for item in listing]

    def read(self, key):
        return self.cluster.s3.get_object(self.bucket, key).data

    def find(self, prefix, path):
        """The content of the one object under `prefix` whose key ends in `path`."""
        [key] = [key for key in self.keys(prefix) if key.endswith(f"/{path}")]
        return self.read(key)

    def stored(self, run):
        """The names of the run's committed checkpoints, oldest first."""
        entry = Journal(self.cluster.store(self.url(run))).newest()
        return [checkpoint.name for checkpoint in entry.checkpoints] if entry else []

    def problem(self, job):
        """The reason and message for which the job is not healthy, or an empty string."""
        for condition in self.status(job).get("conditions", []):
            if (condition["type"], condition["status"]) == ("Healthy", "False"):
                return f"{condition['reason']}: {condition['message']}"
        return ""

    # Waiting

    def wait(self, condition, timeout=PATIENCE):
        """The condition's first true value."""
        return until(condition, timeout, interval=0.5)

    def wait_for_phase(self, job, phase, timeout=PATIENCE):
        """The job's status. Fails at once if the job ends in another phase."""

        def reached():
            status = self.status(job)
            assert status.get("phase") not in {"Succeeded", "Failed"} - {phase}, status
            return status.get("phase") == phase and status

        return self.wait(reached, timeout)

    def wait_for_log(self, job, text, *, besides=()):
        """The name of a pod of the job whose trainer has printed `text`."""

        def found():
            ended = self.status(job).get("phase") in {"Succeeded", "Failed"}
            pods = [pod for pod in self.pods(job) if pod not in besides and text in self.logs(pod)]
            assert pods or not ended, f"{job} ended, and no trainer printed {text!r}"
            return pods

        return self.wait(found)[0]

    def diagnosis(self):
        """For the report of a failed test."""
        parts = [self.kubectl("get", "trainingjobs,jobs,pods,events", check=False)]
        parts.append(self.kubectl("get", "tj", "-o=jsonpath={.items[*].status}", check=False))
        for pod in self.list("pods"):
            for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
                names = pod["metadata"]["name"], container["name"]
                parts.append(f"--- {'/'.join(names)}\n{self.logs(*names)[-3000:]}")
        operator = Namespace(self.cluster, self.cluster.operator_namespace)
        for pod in operator.list("pods"):
            log = operator.logs(pod["metadata"]["name"], pod["spec"]["containers"][0]["name"])
            parts.append("--- operator")
            parts += [line for line in log.splitlines() if self.name in line][-30:]
        return "\n".join(parts)

"""Installs Kueue: its release, or with no internet access a build from KUEUE_SOURCE."""

import json
import os
import shutil
from pathlib import Path

import yaml

from tests.cluster.harness import images
from tests.cluster.harness.shell import STATE, WORK, ClusterError, lock, run, step
from tests.support.wait import until

RELEASE = "https://github.com/kubernetes-sigs/kueue/releases/download/v0.19.2/manifests.yaml"
IMAGE = "localhost/kueue:dev"
KUBECTL = ("kubectl", "--namespace=kueue-system")
DEPLOYMENT = "deployment/kueue-controller-manager"
PODS_READY_SECONDS = 150
FLAVOR = {
    "apiVersion": "kueue.x-k8s.io/v1beta2",
    "kind": "ResourceFlavor",
    "metadata": {"name": "any"},
}


def ensure(backend):
    stamp, source = STATE / "kueue.installed", os.environ.get("KUEUE_SOURCE")
    with lock("kueue"):
        if stamp.exists():
            return
        manifest = _build(backend, Path(source).resolve()) if source else None
        with step("Installing Kueue"):
            try:
                filename = "-" if manifest else RELEASE
                run("kubectl", "apply", "--server-side", "-f", filename, stdin=manifest or "")
            except ClusterError as error:
                raise ClusterError(f"{error}With no internet access, set KUEUE_SOURCE.") from None
            # The bare cluster cannot serve these, and no namespace is deleted while they fail.
            run("kubectl", "delete", "apiservices", "--selector=app.kubernetes.io/name=kueue")
            _shorten_pods_ready_timeout()
            run(*KUBECTL, "rollout", "status", DEPLOYMENT, "--timeout=10m")
            # Its webhooks answer only some time after its pod is ready.
            apply, flavor = ("kubectl", "apply", "-f-"), json.dumps(FLAVOR)
            until(lambda: "rror" not in run(*apply, stdin=flavor, check=False), 300, interval=2)
        stamp.touch()


def _shorten_pods_ready_timeout():
    name, key = "configmap/kueue-manager-config", "controller_manager_config.yaml"
    config = yaml.safe_load(json.loads(run(*KUBECTL, "get", name, "-o=json"))["data"][key])
    config["waitForPodsReady"] = {"timeout": f"{PODS_READY_SECONDS}s"}
    run(*KUBECTL, "patch", name, "--patch", json.dumps({"data": {key: yaml.safe_dump(config)}}))
    run(*KUBECTL, "rollout", "restart", DEPLOYMENT)


def _build(backend, source):
    """Kueue vendors its dependencies, so Go is all that it needs. Returns its manifest."""
    context = WORK / "kueue"
    if not (context / "manager").exists():
        if not shutil.which("go"):
            raise ClusterError("building Kueue needs Go 1.26 on PATH; conda-forge has it")
        with step("Compiling Kueue, once for this checkout"):
            environment = ("env", "GOFLAGS=-mod=vendor", "GOPROXY=off", "CGO_ENABLED=0")
            # Without optimisation it compiles in about ten minutes on two cores.
            flags = ("-gcflags=all=-N -l", "-ldflags=-s -w", "-o", context / "manager")
            run(*environment, "go", "build", "-C", source, *flags, "./cmd/kueue")
    dockerfile = context / "Dockerfile"
    dockerfile.write_text('FROM scratch\nCOPY manager /\nUSER 65532\nENTRYPOINT ["/manager"]\n')
    images.provide(backend, IMAGE, "built", lambda: backend.build(IMAGE, dockerfile, context))
    documents = list(yaml.safe_load_all(run("kubectl", "kustomize", source / "config/default")))
    [deployment] = [each for each in documents if each["kind"] == "Deployment"]
    manager = deployment["spec"]["template"]["spec"]["containers"][0]
    manager |= {"image": IMAGE, "imagePullPolicy": "Never"}
    manager["resources"]["requests"]["cpu"] = "100m"
    return "\n".join(map(json.dumps, documents))

"""Installing Piton as a user would: by Helm, or from manifests/."""

import json
import os

from tests.cluster.harness.images import digest
from tests.cluster.harness.shell import ROOT, STATE, lock, run, step

METHODS = ("helm", "manifests")
NAMESPACE = "piton-system"
REPLICAS = 2
RECORD = STATE / "install.json"
OVERLAY = STATE / "overlay"


def current():
    return json.loads(RECORD.read_text()) if RECORD.exists() else {}


def ensure(method, image):
    wanted = {"method": method, "image": image, "sources": digest("charts", "manifests")}
    with lock("install"):
        before = current()
        if before == wanted:
            return
        if before.get("method", method) != method:
            with lock("tests"):
                uninstall(before["method"])
        with step(f"Installing Piton ({method})"):
            (_by_helm if method == "helm" else _from_manifests)(*image.split(":"))
            run("kubectl", "rollout", "status", "deployment", "-n", NAMESPACE, "--timeout=5m")
        RECORD.write_text(json.dumps(wanted))


def _by_helm(repository, tag):
    run("helm", "package", "charts/piton", "--destination", STATE / "chart")
    package = max((STATE / "chart").iterdir(), key=os.path.getmtime)
    run(
        *("helm", "upgrade", "--install", "piton", package),
        *("--namespace", NAMESPACE, "--create-namespace", "--reset-values"),
        image_values(f"{repository}:{tag}"),
    )


def image_values(image):
    repository, tag = image.split(":")
    return f"--set-string=image.repository={repository},image.tag={tag},image.pullPolicy=Never"


def _from_manifests(repository, tag):
    kustomization = {
        "resources": [os.path.relpath(ROOT / "manifests", OVERLAY)],
        "images": [{"name": "piton-operator", "newName": repository, "newTag": tag}],
    }
    OVERLAY.mkdir(exist_ok=True)
    (OVERLAY / "kustomization.yaml").write_text(json.dumps(kustomization))
    run("kubectl", "apply", "--kustomize", OVERLAY)


def uninstall(method):
    if method == "helm":
        run("helm", "uninstall", "piton", "--namespace", NAMESPACE)
        run("kubectl", "delete", "mutatingwebhookconfiguration/piton")
        run("kubectl", "delete", "crd/trainingjobs.piton.dev", f"namespace/{NAMESPACE}")
    else:
        run("kubectl", "delete", "--kustomize", OVERLAY)
    RECORD.unlink()

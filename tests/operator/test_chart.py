"""The chart's options, and the files that are generated from it and from the models."""

import base64
import json
import re
import runpy

import pytest
from prometheus_client import generate_latest

from piton_operator.builders.containers import DEFAULT_RESOURCES
from piton_operator.runtime import metrics
from tests.operator.plane import Namespace, render_chart
from tests.support import ROOT, tool

MONITORING = [f"--set=monitoring.{part}.enabled=true" for part in ("podMonitor", "rules")]
MONITORING.append("--set=monitoring.dashboard.enabled=true")


def by_kind(*values):
    return {document["kind"]: document for document in render_chart(*values)}


def test_generated_files_are_current():
    generated = runpy.run_path(ROOT / "scripts/render_manifests.py")["generated"](tool("helm"))
    stale = [path for path, text in generated.items() if path.read_text() != text]
    assert not stale, "run `make manifests`"


def test_all_of_it_is_valid_and_its_pods_are_restricted(plane):
    ns = Namespace(plane, **{"pod-security.kubernetes.io/enforce": "restricted"})
    values = ["--set=tolerations[0].operator=Exists,nodeSelector.a=b,imagePullSecrets[0].name=c"]
    documents = render_chart(*values, MONITORING[-1], namespace=ns.name)
    plane.apply(*documents, flags=["--dry-run=server", "--warnings-as-errors"])
    [pod] = [d["spec"]["template"] for d in documents if d["kind"] == "Deployment"]
    assert pod["spec"]["nodeSelector"] == {"a": "b"}
    arguments = dict(item.split("=", 1) for item in pod["spec"]["containers"][0]["args"])
    assert json.loads(arguments["--sidecar-resources"]) == DEFAULT_RESOURCES


def test_certificate_sources():
    def parts(*values):
        kinds = by_kind(*(f"--set=webhook.certificate.{value}" for value in values))
        [volume] = kinds["Deployment"]["spec"]["template"]["spec"]["volumes"]
        client = kinds["MutatingWebhookConfiguration"]["webhooks"][0]["clientConfig"]
        return kinds, volume["secret"]["secretName"], client.get("caBundle")

    kinds, secret, bundle = parts()
    assert (kinds["Secret"]["metadata"]["name"], kinds["Secret"]["data"]["ca.crt"]) == (
        secret,
        bundle,
    )

    kinds, secret, bundle = parts("source=certManager")
    assert (kinds["Certificate"]["spec"]["secretName"], bundle) == (secret, None)
    assert kinds["Certificate"]["spec"]["issuerRef"]["name"] == kinds["Issuer"]["metadata"]["name"]
    annotations = kinds["MutatingWebhookConfiguration"]["metadata"]["annotations"]
    assert annotations == {"cert-manager.io/inject-ca-from": "piton-system/piton"}

    kinds, secret, bundle = parts("source=existingSecret", "secretName=mine", "caBundle=PEM")
    assert (secret, base64.b64decode(bundle), "Secret" in kinds) == ("mine", b"PEM", False)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("image.repo=x", "repo"),
        ("logFormat=xml", "logFormat"),
        ("webhook.certificate.source=existingSecret", "secretName"),
    ],
)
def test_bad_value_is_refused_by_name(value, text):
    with pytest.raises(ValueError, match=text):
        render_chart(f"--set={value}")


def test_alerts_and_dashboard_use_only_metrics_that_exist():
    kinds = by_kind(*MONITORING)
    queries = [rule["expr"] for rule in kinds["PrometheusRule"]["spec"]["groups"][0]["rules"]]
    panels = json.loads(kinds["ConfigMap"]["data"]["piton.json"])["panels"]
    queries += [panel["targets"][0]["expr"] for panel in panels]
    assert "_SECONDS" not in " ".join(queries)

    known = set(re.findall(r"piton_\w+", generate_latest(metrics.REGISTRY).decode()))
    known |= {family.name for family in metrics.JobMetrics(list).collect()}
    source = (ROOT / "sidecar/piton_sidecar/metrics.py").read_text()
    for name in set(re.findall(r"piton_\w+", " ".join(queries))) - known:
        assert name.removeprefix("piton_").removesuffix("_total") + '"' in source, name

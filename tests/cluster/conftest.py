"""Tests here run against the cluster that `python -m tests.cluster up` made."""

import os
from pathlib import Path

import pytest

from tests.cluster.harness.backends import choose
from tests.cluster.harness.cluster import Cluster
from tests.cluster.harness.install import REPLICAS
from tests.cluster.harness.link import Link
from tests.cluster.harness.namespace import Namespace
from tests.cluster.harness.shell import ClusterError, lock


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.timeout(900, func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and "ns" in item.funcargs:
        try:
            diagnosis = item.funcargs["ns"].diagnosis()
        except Exception as error:  # Raised from a hook, it would end the whole session.
            diagnosis = repr(error)
        report.sections.append(("namespace", diagnosis))
    return report


@pytest.fixture(scope="session")
def cluster():
    existing = Cluster.existing()
    if not existing:
        try:
            choose()
            reason = "no cluster is up; run `make cluster-up`"
        except ClusterError as error:
            reason = str(error)
        # Whoever names a back end expects these tests to run.
        (pytest.fail if os.environ.get("CLUSTER") else pytest.skip)(reason)
    return existing


@pytest.fixture(autouse=True)
def _turn(request, cluster):
    alone = request.node.get_closest_marker("alone")
    with lock("tests", shared=not alone):
        yield
        if alone:
            cluster.scale_operator(REPLICAS)


@pytest.fixture
def ns(cluster, _turn):
    namespace = Namespace(cluster)
    namespace.create()
    yield namespace
    namespace.delete()


@pytest.fixture
def link(ns):
    return Link(ns)


@pytest.fixture
def webhook(cluster):
    if cluster.installed_by != "helm":
        pytest.skip("manifests/ has no webhook")

"""The added containers under random LimitRanges, as a real API server judges them."""

import random
from dataclasses import replace

from piton_operator.builders.attempt import build_job, trial_pod
from piton_operator.builders.resources import NamespaceLimits
from tests.operator.plane import ApiRefusalError, Namespace
from tests.operator.samples import DEFAULTS, manifest

AMOUNTS = {
    "cpu": ["5m", "50m", "250m", "1", "1500m", "8"],
    "memory": ["48Mi", "100M", "128Mi", "512Mi", "2Gi", "64Gi"],
}


def random_limit_range(rng):
    item = {"type": "Container"}
    for name, amounts in AMOUNTS.items():
        ascending = sorted(rng.choices(amounts, k=4), key=amounts.index)
        for field, amount in zip(
            ("min", "defaultRequest", "default", "max"), ascending, strict=True
        ):
            if rng.random() < 0.5:
                item.setdefault(field, {})[name] = amount
        if rng.random() < 0.3:
            item.setdefault("maxLimitRequestRatio", {})[name] = rng.choice(["1", "1.5", "3"])
    return {"metadata": {"name": "limits"}, "spec": {"limits": [item]}}


def test_added_containers_fit_any_limit_range(plane):
    rng, tried = random.Random(0), 0
    while tried < 25:
        ns = Namespace(plane)
        try:
            limit_range = ns.create("limitranges", random_limit_range(rng))
        except ApiRefusalError:  # Its ratio contradicts its other bounds.
            continue
        tried += 1
        body = ns.create("trainingjobs", manifest(), dry_run=True)
        job = build_job(body, 1, replace(DEFAULTS, limits=NamespaceLimits([limit_range])))
        pod = trial_pod(job)
        del pod["spec"]["containers"][0]
        assert ns.create("pods", pod, dry_run=True), limit_range

"""The operator against a real API server, with many TrainingJobs whose pods never run."""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench._site import usage
from piton_operator.builders.attempt import trial_pod
from tests.operator.plane import ControlPlane, Namespace, Operator
from tests.operator.samples import manifest, template


def percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"median {cuts[49] * 1000:.1f} ms, 99th percentile {cuts[98] * 1000:.1f} ms"


def apply_to_job(plane, ns, count, rate):
    """From before each TrainingJob's request until a watch shows its Job."""
    sent, seen = {}, {}
    watch = plane.http.request(
        "GET",
        f"https://127.0.0.1:{plane.port}/{ns.path('jobs')}?watch=true&resourceVersion=0",
        headers={"Authorization": f"Bearer {plane.token}"},
        preload_content=False,
    )

    def follow():
        for line in watch:
            name = json.loads(line)["object"]["metadata"]["labels"]["piton.dev/job"]
            seen.setdefault(name, time.monotonic())
            if len(seen) == count:
                return

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    start = time.monotonic()
    with ThreadPoolExecutor(16) as pool:
        requests = []
        for number in range(count):
            time.sleep(max(0, start + number / rate - time.monotonic()))
            sent[f"job-{number}"] = time.monotonic()
            requests.append(pool.submit(ns.create, "trainingjobs", manifest(f"job-{number}")))
        for request in requests:
            request.result()
    follower.join(120)
    assert len(seen) == count, f"only {len(seen)} of {count} Jobs were seen"
    return [seen[name] - sent[name] for name in sent]


def review(ns, job):
    """What the API server sends for the first pod of a Job."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "controller": True}
    pod = template(restartPolicy="Never")
    pod["metadata"] = {
        "namespace": ns.name,
        "labels": {"piton.dev/attach": "attached"},
        "annotations": {"batch.kubernetes.io/job-completion-index": "0"},
        "ownerReferences": [owner | {key: job["metadata"][key] for key in ("name", "uid")}],
    }
    request = {"uid": "1", "operation": "CREATE", "userInfo": {}, "object": pod}
    return request | {"resource": {"group": "", "version": "v1", "resource": "pods"}}


def webhook(plane, operator, requests, rounds, resync_begins):
    """Round trips on one TLS connection, as the API server makes them, until a resync is over."""
    url, seconds = f"https://127.0.0.1:{operator.webhook_port}/attach", []
    while len(seconds) < rounds or len(seconds) % 100 or last_resync(operator) < resync_begins:
        request = requests[len(seconds) % len(requests)]
        start = time.monotonic()
        answer = plane.http.request("POST", url, json={"request": request}).json()["response"]
        seconds.append(time.monotonic() - start)
        assert answer.get("patch"), answer
        time.sleep(0.01)
    return seconds


def wait_for_quiet(operator):
    """Gives the number of writes so far."""
    before = None
    while before != (before := operator.writes()):
        time.sleep(3)
    return before


def metric(operator, name):
    return float(re.search(rf"^{name} (\S+)", operator.metrics(), re.M)[1])


def cpu_seconds(operator):
    return metric(operator, "process_cpu_seconds_total")


def last_resync(operator):
    return metric(operator, "piton_operator_last_resync_timestamp_seconds")


def wait_for_resync_to_near(operator, interval):
    """Gives the time at which the next begins, which is two seconds away."""
    while not (begins := last_resync(operator) + interval) - time.time() > 2:
        time.sleep(1)
    time.sleep(max(0, begins - 2 - time.time()))
    return begins


def measure(count, options):
    with (
        tempfile.TemporaryDirectory() as directory,
        ControlPlane(directory) as plane,
        Operator(
            plane, f"--resync-seconds={options.resync}", "--lease=piton-system/piton"
        ) as operator,
    ):
        ns = Namespace(plane)
        cpu = cpu_seconds(operator)
        latencies = apply_to_job(plane, ns, count, options.rate)
        print(f"{count} TrainingJobs at {options.rate}/s; load average {os.getloadavg()[0]:.1f}")
        print(f"  apply to Job created: {percentiles(latencies)}")
        wait_for_quiet(operator)
        print(f"    operator CPU for each: {(cpu_seconds(operator) - cpu) / count * 1000:.1f} ms")
        # No Job controller runs here, and the operator's memory should count a pod for each.
        for job in ns.list("jobs"):
            ns.create("pods", trial_pod(job))
        wait_for_quiet(operator)
        ns.create("trainingjobs", manifest("attached", attach={}))
        reviews = [review(ns, job) for job in ns.list("jobs")]
        began = wait_for_resync_to_near(operator, options.resync)
        cpu = cpu_seconds(operator)
        calls = webhook(plane, operator, reviews, options.rounds, began)
        print(f"  webhook, {len(calls)} pods: {percentiles(calls)}")
        each = (cpu_seconds(operator) - cpu) / len(calls)
        print(f"    operator CPU for each: {each * 1000:.1f} ms; load {os.getloadavg()[0]:.1f}")
        before = wait_for_quiet(operator)
        time.sleep(options.idle)
        print(f"  writes in {options.idle} idle seconds: {operator.writes() - before:.0f}")
        print(f"  peak memory: {usage(operator.process.pid)['memory']:.0f} MiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--rate", type=float, default=10, help="TrainingJobs a second")
    parser.add_argument("--rounds", type=int, default=1000, help="the fewest calls of the webhook")
    parser.add_argument("--resync", type=int, default=120, help="seconds between two resyncs")
    parser.add_argument("--idle", type=int, default=180, help="seconds; spans a resync")
    arguments = parser.parse_args()
    for jobs in arguments.jobs:
        measure(jobs, arguments)

"""Programs that run in the tests' pods."""

import re
import textwrap
from pathlib import Path

HERE = Path(__file__).parent


def toy(script):
    """A trainer's source, which may use all that toy.py defines."""
    return (HERE / "toy.py").read_text() + textwrap.dedent(script)


def release(ns, pod, name):
    """Lets a toy trainer go on from `pause(name)`."""
    ns.wait(lambda: f"paused at {name}." in ns.logs(pod))
    ns.exec(pod, f"touch /tmp/{name}")


def torch_job(ns, name, command, **spec):
    """A TrainingJob on the PyTorch image, with stall.py and sharded.py in /trainers."""
    scripts = {file: (HERE / file).read_text() for file in ("stall.py", "sharded.py")}
    metadata = {"name": "trainers"}
    ns.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": scripts})
    container = {
        "image": ns.cluster.trainer_image,
        "command": command.split(),
        "volumeMounts": [{"name": "trainers", "mountPath": "/trainers"}],
    }
    volumes = [{"name": "trainers", "configMap": metadata}]
    template = ns.template("", container=container, volumes=volumes)
    return ns.job(name, template=template, samples={"path": "/samples"}, **spec)


def final_weights(ns, job):
    """The digest that the job prints at its end, once it has succeeded."""
    ns.wait_for_phase(job, "Succeeded")
    return re.search(r"final weights (\w{64})", ns.logs(ns.wait_for_log(job, "final weights")))[1]

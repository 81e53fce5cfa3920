import json

import pytest

REPORT = """
import getpass, json, os, pathlib, subprocess, sys
import piton_operator.spec, piton_sidecar.cli
modules = [getattr(module, "__cached__", None) for module in list(sys.modules.values())]
print(json.dumps({
    "uid": os.getuid(),
    "user": getpass.getuser(),
    "uncompiled": [path for path in modules if path and not os.path.exists(path)],
    "bytes": sum(file.lstat().st_size for file in pathlib.Path(sys.prefix).rglob("*")),
    "help": subprocess.check_output(["piton", "--help"], text=True),
}))
"""


@pytest.mark.parametrize(("user", "uid"), [({}, 65532), ({"runAsUser": 12345}, 12345)])
def test_image_is_small_and_works_without_root_on_a_read_only_file_system(ns, user, uid):
    context = {"runAsNonRoot": True, "readOnlyRootFilesystem": True, **user}
    template = ns.template(REPORT, container={"securityContext": context}, restartPolicy="Never")
    ns.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, **template})
    ns.wait(lambda: ns.get("pods", "probe")["status"]["phase"] in {"Succeeded", "Failed"})

    report = json.loads(ns.logs("probe"))
    assert report["uid"] == uid
    assert report["uncompiled"] == []
    assert report["bytes"] < 300 * 2**20, "Piton and its dependencies, on top of the base image"
    assert "restore" in report["help"]

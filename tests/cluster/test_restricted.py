import pytest

from tests.cluster.trainers import toy

RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def test_private_files_of_uid_1000_survive_in_a_restricted_namespace(ns):
    ns.kubectl("label", "namespace", ns.name, "pod-security.kubernetes.io/enforce=restricted")
    assert "violates PodSecurity" in ns.kubectl("run", "lax", "--image=none", check=False)
    script = toy("""
        import shutil
        if not resume():
            save(10)
            pause("for ever")
        weights = (CHECKPOINTS / "checkpoint-10" / "model.safetensors").stat()
        print(f"owner {weights.st_uid}, mode {weights.st_mode & 0o777:o}")
        save(20)
        shutil.rmtree(CHECKPOINTS / "checkpoint-10")
    """)
    ns.apply(ns.job("job", template=ns.template(script, container={"securityContext": RESTRICTED})))
    ns.wait(lambda: ns.stored("job"))
    ns.evict(*ns.pods("job"))

    assert ns.wait_for_phase("job", "Succeeded")["restarts"] == 1
    assert "owner 1000, mode 600" in ns.logs(ns.wait_for_log("job", "resumed 10."))
    assert ns.stored("job") == ["checkpoint-10", "checkpoint-20"]


@pytest.mark.slow
def test_trainer_with_no_declared_user_resumes_and_is_warned_about_private_files(ns):
    ns.kubectl("label", "namespace", ns.name, "pod-security.kubernetes.io/enforce=restricted")
    context = {key: value for key, value in RESTRICTED.items() if key != "runAsUser"}
    script = toy("resume() or (save(10), pause('for ever'))")
    ns.apply(ns.job("job", template=ns.template(script, container={"securityContext": context})))
    ns.wait(lambda: ns.stored("job") and "UserUnknown" in str(ns.status("job")))
    ns.evict(*ns.pods("job"))
    ns.wait_for_log("job", "resumed 10.")

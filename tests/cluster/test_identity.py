"""A run is its URL, not the TrainingJob that writes it."""

from tests.cluster.trainers import release, toy

ONE_MORE = toy("""
    save(resume() + 10)
    pause("end")
""")


def test_second_job_on_the_same_url_waits_and_names_the_holder(ns):
    ns.apply(ns.job("first", ONE_MORE, storage=ns.storage("run")))
    holder = ns.wait_for_log("first", "saved 10.")
    ns.apply(ns.job("second", ONE_MORE, storage=ns.storage("run")))

    ns.wait_for_phase("second", "WaitingForLock")
    ns.wait(lambda: holder in ns.problem("second"))
    assert holder in ns.describe("second")
    assert ns.logs(*ns.pods("second")) == ""

    release(ns, holder, "end")
    assert ns.wait_for_phase("first", "Succeeded")["restarts"] == 0
    ns.wait_for_log("second", "resumed 10.")


def test_deleted_and_reapplied_job_resumes(ns):
    job = ns.job("job", ONE_MORE)
    ns.apply(job)
    ns.wait(lambda: ns.stored("job"))
    ns.kubectl("delete", "trainingjob", "job")
    ns.apply(job)

    release(ns, ns.wait_for_log("job", "resumed 10."), "end")
    assert ns.wait_for_phase("job", "Succeeded")["restoredFrom"]["name"] == "checkpoint-10"
    assert ns.stored("job") == ["checkpoint-10", "checkpoint-20"]

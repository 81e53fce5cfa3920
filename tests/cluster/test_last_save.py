"""A trainer that saves on SIGTERM, within what is left of the grace period."""

from tests.cluster.trainers import toy


def evict_after_the_first_checkpoint(ns):
    ns.wait(lambda: ns.stored("job"))
    pod = ns.wait_for_log("job", "paused at work.")
    ns.evict(pod)


def test_save_on_sigterm_goes_ahead_of_queued_samples(ns, link):
    script = toy("""
        def last_save(*_):
            for number in range(200):
                (SAMPLES / f"{number}.bin").write_bytes(os.urandom(MIB))
            time.sleep(3)
            # Its weights go up ahead of the marker, and must have the link then too.
            save(20, 4 * MIB, before_marker=lambda: time.sleep(2))
            sys.exit(0)

        if not resume():
            signal.signal(signal.SIGTERM, last_save)
            save(10)
            pause("work")
    """)
    link.throttle(1 << 20)  # The samples alone would take five grace periods.
    job = ns.job(
        "job",
        storage=ns.storage("job", endpoint=link.endpoint),
        samples={"path": "/samples"},
        template=ns.template(script, terminationGracePeriodSeconds=40),
    )
    ns.apply(job)
    evict_after_the_first_checkpoint(ns)

    assert ns.wait_for_phase("job", "Succeeded")["restoredFrom"]["name"] == "checkpoint-20"
    ns.wait_for_log("job", "resumed 20.")


def test_save_on_sigterm_that_runs_out_of_time_leaves_the_earlier_commit(ns):
    script = toy("""
        if not resume():
            signal.signal(signal.SIGTERM, lambda *_: save(20, before_marker=lambda: pause("torn")))
            save(10)
            pause("work")
    """)
    ns.apply(ns.job("job", script))
    evict_after_the_first_checkpoint(ns)

    ns.wait_for_phase("job", "Succeeded")
    ns.wait_for_log("job", "resumed 10.")
    assert ns.stored("job") == ["checkpoint-10"]

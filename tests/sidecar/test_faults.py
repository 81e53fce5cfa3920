"""Outages, full disks and unreadable files are reported, and lose nothing."""

import os
import shutil
import signal
import subprocess

import pytest

from piton.store import open_store
from tests.support.runs import PITON, contents, keys, piton, save, stored, weights, write

MIB = 1 << 20

# Root can read anything; without these two capabilities it is bound by the owner's bits.
BOUND_BY_MODES = (
    ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
)


@pytest.fixture
def small_disk(tmp_path):
    """A command prefix under which `tmp_path/disk` is a file system of 1 MiB."""
    (tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=1m tmpfs {tmp_path}/disk && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    return prefix


def test_an_outage_is_reported_pins_one_checkpoint_and_is_caught_up(launch, s3_url, proxy, out):
    run = launch(s3_url, out, lease=30).started()
    outage = proxy.reset()
    for step in range(1, 11):
        save(out, step)
        shutil.rmtree(out / f"checkpoint-{step - 1}", ignore_errors=True)
        assert len(list(out.parent.glob(".out.piton/*/pins/*"))) <= 1
    run.says("warning")
    outage.remove()
    run.stores("checkpoint-10")
    run.exit().ends()
    assert not list(out.parent.glob(".out.piton/*/pins/*"))


def test_a_trainer_that_succeeds_is_no_success_until_its_files_are_stored(
    launch, s3_url, proxy, out
):
    run = launch(s3_url, out, "--retry-for", 0).started()
    denied = proxy.answer(403, method="PUT", key="checkpoints/")
    save(out, 1)
    run.exit().ends(69)
    denied.remove()

    assert stored(s3_url) == []
    assert "finished" not in piton("status", s3_url).stdout
    assert launch(s3_url, out).started().resume["step"] == 1


def test_a_flush_that_hangs_can_be_interrupted(launch, s3_url, proxy, out):
    run = launch(s3_url, out).started()
    hung = proxy.hang(method="PUT", key="checkpoints/")
    save(out, 1)
    run.exit().until(lambda: hung.hits)
    run.until(lambda: run.signal(signal.SIGINT).process.poll() is not None)
    run.ends(130)


def test_a_denied_delete_does_not_stop_the_commits(launch, s3_url, proxy, out):
    proxy.answer(403, when=lambda request: request.method == "DELETE" or "delete" in request.query)
    run = launch(s3_url, out, "--keep-last", 1).started()
    for step in (1, 2, 3):
        save(out, step)
        run.stores(f"checkpoint-{step}")
    run.exit().ends()
    assert "cannot delete" in run.log


def test_an_unreadable_file_blocks_the_commit_is_named_and_fails_the_job(launch, url, out):
    run = launch(url, out, prefix=BOUND_BY_MODES).started()
    save(out, 1)
    run.settle()
    staged = save(out.parent / "staged", 2)
    (staged / "model.safetensors").chmod(0)
    staged.rename(out / "checkpoint-2")
    run.says("checkpoint-2/model.safetensors")
    run.exit().ends(74)
    assert stored(url) == ["checkpoint-1"]


def test_a_restore_that_does_not_fit_says_so_and_does_not_start(
    launch, url, out, tmp_path, small_disk
):
    save(out, 1, size=2 * MIB)
    piton("push", out, url)
    run = launch(url, tmp_path / "disk", prefix=small_disk).ends(74)
    assert "use a larger volume" in run.log
    assert not run.has_started
    piton("verify", url)


def test_a_save_that_fills_the_disk_leaves_the_last_one_standing(url, out, tmp_path, small_disk):
    save(out, 1)
    save(out, 2, size=2 * MIB)
    disk = tmp_path / "disk"
    script = f"cp -r {out}/checkpoint-1 {disk}; cp -r {out}/checkpoint-2 {disk} || exit 28"
    arguments = ["run", "--store", url, "--checkpoints", disk, "--", "sh", "-c", script]
    done = subprocess.run([*small_disk, *PITON, *arguments], capture_output=True, text=True)

    assert done.returncode == 28, done.stderr
    assert stored(url) == ["checkpoint-1"]


def test_what_a_killed_upload_leaves_is_cleaned_up_by_the_next_writer(launch, s3_url, proxy, out):
    run = launch(s3_url, out).started()
    save(out, 1)
    run.settle()
    held = proxy.hang(when=lambda request: request.query.get("partNumber") == "2")
    save(out, 2, size=20 * MIB)
    run.until(lambda: held.hits)
    run.kill()
    key = proxy.seen(when=lambda request: "uploadId" in request.query)[0].key.removeprefix("run/")
    held.remove()

    launch(s3_url).started().exit().ends()

    assert proxy.count(method="DELETE", when=lambda request: "uploadId" in request.query) == 1
    assert open_store(s3_url).abort_uploads([key]) == 0
    assert not [key for key in keys(s3_url) if "checkpoint-2" in key]


def test_whole_files_go_up_before_the_marker_and_only_once(launch, s3_url, proxy, out):
    run = launch(s3_url, out).started()
    folder = save(out, 1)
    run.settle()
    files = contents(folder) | {"model.safetensors": weights(2, 2 * MIB)}
    state = files.pop("trainer_state.json").replace(b"1", b"2")
    write(out / "checkpoint-2", files)
    run.until(lambda: any(key.endswith("checkpoint-2/model.safetensors") for key in keys(s3_url)))
    assert stored(s3_url) == ["checkpoint-1"]
    write(out / "checkpoint-2", {"trainer_state.json": state})
    run.stores("checkpoint-2")
    assert proxy.count(method="PUT", key="checkpoint-2/model.safetensors") == 1


def test_retention_deletes_by_its_rules_and_leaves_no_objects_behind(launch, url, out):
    flags = ["--keep-last", 1, "--keep-every-steps", 40, "--keep-best", 1, "--metric", "eval_loss"]
    run = launch(url, out, *flags).started()
    for step, loss in [(10, 3), (20, 1), (30, 2), (50, 2), (60, 2), (70, 2)]:
        save(out, step, loss=loss)
        run.settle()
    run.exit().ends()

    kept = ["checkpoint-20", "checkpoint-50", "checkpoint-70"]
    assert stored(url) == kept
    for area in ("checkpoints/", "manifests/"):
        assert sorted({key.split("/")[1][14:] for key in keys(url, area)}) == kept


def test_saves_that_were_passed_over_are_stored_afterwards_in_their_place(
    launch, s3_url, proxy, out
):
    run = launch(s3_url, out, lease=30).started()
    save(out, 1)
    run.settle()
    outage = proxy.reset()
    save(out, 2)
    run.says("warning")
    run.signal(signal.SIGSTOP)
    save(out, 3)
    save(out, 4)
    tie = (out / "checkpoint-4").stat().st_mtime_ns
    for path in out.glob("checkpoint-[234]/*"):
        os.utime(path, ns=(tie, tie))
    outage.remove()
    run.signal(signal.SIGCONT).until(lambda: len(stored(s3_url)) == 4)

    assert stored(s3_url) == [f"checkpoint-{step}" for step in (1, 2, 3, 4)]
    assert "stored the earlier checkpoint-3" in run.log


def test_unchanged_weights_are_copied_inside_the_store_even_by_a_new_writer(s3_url, proxy, out):
    save(out, 1, size=2 * MIB)
    piton("push", out, s3_url)
    save(out, 2, size=2 * MIB, seed=1)
    proxy.requests.clear()
    piton("push", out, s3_url)

    assert sum(request.size for request in proxy.requests) < MIB / 10
    assert stored(s3_url) == ["checkpoint-1", "checkpoint-2"]
    piton("verify", s3_url)

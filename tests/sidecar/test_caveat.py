"""When the sidecar says that completeness is a heuristic."""

import shutil

from tests.support.runs import archive, save, write

CAVEAT = "no file marks the end of a save"


def test_the_empty_folder_of_a_marked_first_save_brings_no_warning(launch, url, out):
    run = launch(url, out).started()
    (out / "checkpoint-100").mkdir()
    run.settle()
    save(out, 100)
    run.stores("checkpoint-100")
    assert CAVEAT not in run.exit().ends().log


def test_a_trainer_that_deletes_before_it_saves_is_warned_once(launch, url, out):
    run = launch(url, out).started()
    write(out, {"step-1/model.pt": archive(1)})
    run.says(CAVEAT)
    shutil.rmtree(out / "step-1")
    run.settle()
    write(out, {"step-2/model.pt": archive(2)})
    assert run.exit().ends().log.count(CAVEAT) == 1

from tests.support.runs import piton, save, stored


def test_an_earlier_checkpoint_that_holds_a_link_is_not_pushed_again(tmp_path):
    out, url = tmp_path / "out", tmp_path / "store"
    for step in (1, 2):
        (save(out, step) / "weights").symlink_to("model.safetensors")
    for _ in range(2):
        piton("push", out, url)
        assert stored(url) == ["checkpoint-1", "checkpoint-2"]

import pytest


@pytest.mark.parametrize(
    ("spec", "fields"),
    [
        ({"checkpoints": {"path": "/c", "kepe": {"last": 1}}}, ["spec.checkpoints.kepe"]),
        ({"storage": {"url": "https://bucket/run"}}, ["spec.storage.url"]),
        ({"storage": {"url": "s3://"}}, ["spec.storage.url"]),
        ({"samples": {"path": "/checkpoints/samples"}}, ["checkpoints.path", "samples.path"]),
    ],
    ids=["misspelt field", "wrong scheme", "no bucket", "nested paths"],
)
def test_mistake_is_refused_with_the_field_named(ns, spec, fields):
    job = ns.job("job")
    job["spec"]["storage"] |= spec.get("storage", {})
    job["spec"] |= {key: value for key, value in spec.items() if key != "storage"}

    error = ns.apply(job, check=False)

    assert all(field in error for field in fields), error
    assert ns.get("trainingjobs", "job") is None

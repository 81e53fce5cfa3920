from datetime import UTC, datetime
from urllib.parse import quote, urlsplit

from hypothesis import given, settings
from hypothesis import strategies as st
from minio.signer import sign_v4_s3

from piton.store import Credentials
from piton.store.s3 import signing

NAMES = st.text("abz-2", min_size=1, max_size=4)


@settings(max_examples=60)
@given(
    key=st.text(max_size=12),
    query=st.dictionaries(NAMES, st.text(max_size=6), max_size=4),
    headers=st.dictionaries(NAMES, st.text('ab ="*,', max_size=8), max_size=4),
    secret=st.text("aZ/+é", min_size=1, max_size=8),
    token=st.none() | st.just("t/+="),
    now=st.integers(0, 2**32),
)
def test_the_signature_is_that_of_minios_signer(key, query, headers, secret, token, now):
    pairs = "&".join(f"{name}={quote(value, safe='')}" for name, value in query.items())
    target = f"/bucket/{quote(key)}" + (pairs and f"?{pairs}")
    how = {"credentials": Credentials("id", secret, token), "region": "eu-west-1"}
    ours = signing.signed(
        "PUT", target, {"host": "s3", **headers}, payload=signing.EMPTY, now=now, **how
    )
    authorization = ours.pop("authorization")
    theirs = sign_v4_s3(
        method="PUT",
        url=urlsplit(f"http://s3{target}"),
        headers=ours,
        content_sha256=signing.EMPTY,
        date=datetime.fromtimestamp(now, UTC),
        **how,
    )
    assert authorization == theirs["Authorization"]

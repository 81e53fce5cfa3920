"""Finding out whether a store really enforces put-if-absent."""

import secrets
from contextlib import suppress

from piton.errors import AlreadyExistsError, StoreError, UnavailableError, UnfencedStoreError
from piton.store.base import Store

REMEDY = "use a store that enforces it, or set allowUnfenced to accept the risk"


def check_put_if_absent(store: Store, key: str) -> None:
    """Raise UnfencedStoreError unless the store refuses to create `key` twice.

    If only the store's other condition works, the store keeps using that one.
    The small object stays: deleting it could fail a rival's probe, and the next needs one request.
    """
    try:
        _create_twice(store, key)
    except UnfencedStoreError:
        if not (store.switch_condition() and _other_condition_works(store, key)):
            raise


def _other_condition_works(store: Store, key: str) -> bool:
    """If it does not, the store goes back to its first condition."""
    try:
        _create_twice(store, key)
    except BaseException as error:
        store.switch_condition()
        if isinstance(error, UnavailableError) or not isinstance(error, StoreError):
            raise  # An outage proves nothing either way.
        return False
    return True


def _create_twice(store: Store, key: str) -> None:
    with suppress(AlreadyExistsError):
        for _ in range(2):
            store.put(key, secrets.token_hex(16).encode(), if_absent=True)
        raise UnfencedStoreError(
            f"{store.url} ignores put-if-absent, so it cannot keep two writers apart; {REMEDY}"
        )

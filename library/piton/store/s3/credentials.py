"""Which credentials to use, and finding them again when they rotate."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from piton.errors import ForbiddenError, PitonError
from piton.store.environment import read_text, unquoted, variable
from piton.store.parallel import TaskLock
from piton.store.s3.profile import AwsProfile, read_profile

if TYPE_CHECKING:
    from piton.store.s3.botocore_profile import BotocoreProfile

BOTOCORE_SETTINGS = ("role_arn", "sso_session", "sso_start_url", "credential_process")
_NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_REREAD_SECONDS = 10.0
_RENEW_BEFORE_SECONDS = 300.0
_NONE_FOUND = (
    "no credentials were found; set credentialsSecretRef, or AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the pod a workload identity"
)


@dataclass(frozen=True, slots=True)
class Credentials:
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    session_token: str | None = field(default=None, repr=False)
    source: str = field(default="the arguments", compare=False)
    expires: float | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        values = (self.access_key, self.secret_key, self.session_token)
        for name, value in zip(_NAMES[:2], values, strict=False):
            if not value:
                raise ForbiddenError(f"{name} is missing from {self.source}; add it")
        for name, value in zip(_NAMES, values, strict=True):
            if value and not (value.isprintable() and (value.isascii() or name == _NAMES[1])):
                raise ForbiddenError(f"{name} in {self.source} must be one line of plain text")


class CredentialChain:
    """The first source that is set decides. If it fails, no other identity is tried.

    Fixed keys are read here. minio and botocore are slow to import, so each is loaded only for a
    source that needs it.
    """

    def __init__(self, *, region: str, instance_metadata: bool) -> None:
        self._region, self._instance_metadata = region, instance_metadata
        self._lock = TaskLock()
        self._current: Credentials | None = None
        self._good_until = 0.0
        self._botocore: BotocoreProfile | None = None

    def get(self, *, refused: Credentials | None = None) -> Credentials:
        """Look again at once if the store has just `refused` the ones that we hold."""
        if (held := self._usable(refused)) is not None:
            return held
        with self._lock:
            if (held := self._usable(refused)) is not None:
                return held
            old, now = self._current, time.time()
            if old is refused:
                self._botocore = None
            try:
                new = self._find()
            except PitonError:
                # A file that is being rewritten, or a token service that is down for a moment.
                if not old or old is refused or (old.expires or now) < now:
                    raise
                new = old
            self._current = new
            self._good_until = max(
                now + _REREAD_SECONDS, (new.expires or 0) - _RENEW_BEFORE_SECONDS
            )
            return new

    def _usable(self, refused: Credentials | None) -> Credentials | None:
        held = self._current
        return held if held is not refused and time.time() < self._good_until else None

    def _find(self) -> Credentials:
        if directory := variable("PITON_CREDENTIALS_DIR"):
            key, secret, token = (read_text(Path(directory, name)).strip() for name in _NAMES)
            return _from_values(key, secret, token, f"the Secret or directory {directory}")
        key, secret, token = (variable(name) or "" for name in _NAMES)
        if key or secret:
            return _from_values(key, secret, token, "the environment")
        from piton.store.s3 import workload_identity

        if variable("AWS_WEB_IDENTITY_TOKEN_FILE"):
            return workload_identity.from_web_identity(self._region)
        if found := self._from_profile(read_profile()):
            return found
        if variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"):
            return workload_identity.from_container()
        disabled = (variable("AWS_EC2_METADATA_DISABLED") or "").lower() == "true"
        if disabled or not self._instance_metadata:
            raise ForbiddenError(_NONE_FOUND)
        try:
            return workload_identity.from_instance_metadata()
        except PitonError as error:
            raise ForbiddenError(f"{_NONE_FOUND} ({error})") from None

    def _from_profile(self, profile: AwsProfile) -> Credentials | None:
        source = f"the AWS profile {profile.name!r}"
        if variable("AWS_PROFILE") and not profile.settings:
            raise ForbiddenError(f"{source} is absent or empty in AWS's files; check AWS_PROFILE")
        if any(setting in profile.settings for setting in BOTOCORE_SETTINGS):
            from piton.store.s3.botocore_profile import BotocoreProfile

            self._botocore = self._botocore or BotocoreProfile(profile, self._region)
            return self._botocore.credentials()
        key, secret, token = (profile.settings.get(name.lower(), "") for name in _NAMES)
        return Credentials(key, secret, token or None, source) if key or secret else None


def _from_values(key: str, secret: str, token: str, source: str) -> Credentials:
    """kubectl and Docker keep an env file's quotes.

    A password may contain quotes, but an access key never does.
    """
    if unquoted(key) != key:
        key, secret, token = map(unquoted, (key, secret, token))
    return Credentials(key, secret, token or None, source)

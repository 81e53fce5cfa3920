"""Finding credentials, and finding them again when they rotate."""

import re
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path

from piton.errors import ConfigError, ForbiddenError, PitonError, UnavailableError
from piton.store.s3.profile import profile_name, read_profile, read_text, unquoted, variable

_NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_UNSUPPORTED = ("role_arn", "sso_session", "sso_start_url", "credential_process")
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
    def __init__(self, *, region: str, instance_metadata: bool) -> None:
        self._region, self._instance_metadata = region, instance_metadata
        self._lock = threading.Lock()
        self._current: Credentials | None = None
        self._good_until = 0.0

    def get(self, *, refused: Credentials | None = None) -> Credentials:
        """Look again at once if the store has just `refused` the ones that we hold."""
        with self._lock:
            old, now = self._current, time.time()
            if old and old is not refused and now < self._good_until:
                return old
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

    def _find(self) -> Credentials:
        if directory := variable("PITON_CREDENTIALS_DIR"):
            key, secret, token = (read_text(Path(directory, name)).strip() for name in _NAMES)
            return _from_values(key, secret, token, f"the Secret or directory {directory}")
        key, secret, token = (variable(name) or "" for name in _NAMES)
        if key or secret:
            return _from_values(key, secret, token, "the environment")
        if variable("AWS_WEB_IDENTITY_TOKEN_FILE"):
            sts = variable("AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL")
            return self._ask("the web identity token service", sts, timeout=10)
        if found := _from_profile():
            return found
        if variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"):
            return self._ask("the container's credential service", None, timeout=5)
        disabled = (variable("AWS_EC2_METADATA_DISABLED") or "").lower() == "true"
        if disabled or not self._instance_metadata:
            raise ForbiddenError(_NONE_FOUND)
        try:
            endpoint = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT")
            return self._ask("instance metadata", endpoint and endpoint.rstrip("/"), timeout=1)
        except PitonError as error:
            raise ForbiddenError(f"{_NONE_FOUND} ({error})") from None

    def _ask(self, source: str, endpoint: str | None, *, timeout: float) -> Credentials:
        import urllib3
        from minio.credentials.providers import IamAwsProvider

        # urllib3 would log a retry after a network fault with its URL, which holds the token.
        retries = urllib3.Retry(
            total=2,
            connect=0,
            read=0,
            other=0,
            allowed_methods=None,
            status_forcelist=(429, 500, 502, 503, 504),
        )
        pool = urllib3.PoolManager(
            timeout=timeout, retries=retries, ca_certs=variable("AWS_CA_BUNDLE")
        )
        # The provider's errors quote that URL too, so none of them is passed on.
        try:
            with pool:
                found = IamAwsProvider(
                    custom_endpoint=endpoint, http_client=pool, region=self._region
                ).retrieve()
        except urllib3.exceptions.HTTPError:
            raise UnavailableError(f"{source} does not answer") from None
        except (ValueError, KeyError, OSError, SyntaxError) as error:
            status = re.search(r"status code (\d+)$", str(error))
            cause = f"HTTP {status[1]}" if status else "unreadable token file or reply"
            raise ForbiddenError(
                f"{source} gave no credentials ({cause}); check the role and its trust policy"
            ) from None
        expires = found.expiration.replace(tzinfo=UTC).timestamp() if found.expiration else None
        return Credentials(found.access_key, found.secret_key, found.session_token, source, expires)


def _from_values(key: str, secret: str, token: str, source: str) -> Credentials:
    """kubectl and Docker keep an env file's quotes. A password may have its own; a key has none."""
    if unquoted(key) != key:
        key, secret, token = map(unquoted, (key, secret, token))
    return Credentials(key, secret, token or None, source)


def _from_profile() -> Credentials | None:
    """A profile that we cannot use is an error, since going on would pick another identity."""
    profile, source = read_profile(), f"the AWS profile {profile_name()!r}"
    if variable("AWS_PROFILE") and not profile:
        raise ForbiddenError(f"{source} is absent or empty in AWS's files; check AWS_PROFILE")
    for setting in _UNSUPPORTED:
        if setting in profile:
            raise ConfigError(
                f"{source} uses {setting}, which Piton does not support; "
                "use the output of `aws configure export-credentials --format env`"
            )
    key, secret, token = (profile.get(name.lower(), "") for name in _NAMES)
    return Credentials(key, secret, token or None, source) if key or secret else None

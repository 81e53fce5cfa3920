"""Profiles that assume a role, use SSO or run a program. botocore resolves and renews them."""

from piton.errors import ConfigError, ForbiddenError, UnavailableError
from piton.store.s3.credentials import BOTOCORE_SETTINGS, Credentials
from piton.store.s3.profile import AwsProfile
from piton.store.s3.replies import printable

_OTHER_IDENTITIES = ("ec2-credentials-file", "boto-config", "container-role", "iam-role")


class BotocoreProfile:
    def __init__(self, profile: AwsProfile, region: str) -> None:
        self._source = f"the AWS profile {profile.name!r}"
        self._name, self._region = profile.name, profile.region or region
        self._setting = next(name for name in BOTOCORE_SETTINGS if name in profile.settings)
        if "mfa_serial" in profile.settings and "role_arn" in profile.settings:
            raise ConfigError(
                f"{self._source} uses mfa_serial, and nobody can type a code in the middle of a "
                "job; use a profile with credential_process or SSO"
            )
        try:
            import botocore.config
            import botocore.session
        except ImportError:
            raise ConfigError(
                f"{self._source} uses {self._setting}, which needs botocore; "
                "install it, or install Piton with its extra `aws`"
            ) from None
        self._session = botocore.session.Session(profile=self._name)
        self._session.set_config_variable("region", self._region)
        self._session.set_default_client_config(
            botocore.config.Config(connect_timeout=10, read_timeout=10, retries={"max_attempts": 2})
        )

    def credentials(self) -> Credentials:
        """botocore keeps them, and renews them when they have 15 minutes left."""
        from botocore import exceptions

        try:
            resolver = self._session.get_component("credential_provider")
            for provider in _OTHER_IDENTITIES:
                resolver.remove(provider)
            found = self._session.get_credentials()
            keys = found and found.get_frozen_credentials()
        except (exceptions.ConnectionError, exceptions.HTTPClientError):
            # The message is left out, since it may hold a proxy's password.
            raise UnavailableError(
                f"the token service of {self._source} does not answer; "
                "check the network, the proxy and the CA bundle"
            ) from None
        except exceptions.ConfigParseError:
            raise ConfigError(
                f"botocore cannot parse the files of {self._source}; save them as UTF-8 with no "
                "byte order mark, and with each section and each setting once"
            ) from None
        except (exceptions.BotoCoreError, exceptions.ClientError, OSError, RuntimeError) as error:
            raise self._refused(printable(str(error))) from None
        except (ValueError, KeyError, AttributeError):  # These may quote a program's output.
            raise self._refused("the answer is not in AWS's format") from None
        if not keys:
            raise self._refused("its settings are incomplete")
        return Credentials(keys.access_key, keys.secret_key, keys.token or None, self._source)

    def _refused(self, cause: str) -> ForbiddenError:
        remedy = (
            f"run `aws sso login --profile {self._name}`"
            if self._setting.startswith("sso")
            else f"check its {self._setting}"
        )
        return ForbiddenError(f"{self._source} gave no credentials ({cause}); {remedy}")

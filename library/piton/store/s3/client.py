"""One S3 request: signed, sent, and retried for a bounded time."""

import base64
import random
import ssl
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal
from urllib.parse import quote
from xml.etree.ElementTree import Element

from piton.errors import StoreError, UnavailableError
from piton.store.body import Body
from piton.store.cancel import current_scope
from piton.store.s3 import signing
from piton.store.s3.address import REGION, Address
from piton.store.s3.connections import NETWORK_ERRORS, Connection, Pool
from piton.store.s3.credentials import CredentialChain, Credentials
from piton.store.s3.replies import CHECKSUM_MISMATCH, Refusal, parse_xml, printable

_CHECKSUM = "x-amz-checksum-crc32c"
_MAX_REPLY_BYTES = 32 * 2**20
_FIRST_PAUSE_SECONDS = 0.1
_PATIENCE_SECONDS = 60.0
"""No new attempt starts this long after the first failure."""


@dataclass(slots=True)
class Request:
    action: str
    """A verb, for messages."""
    method: str
    key: str = ""
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    """Names are in lower case."""
    body: Body | None = None
    expect: str = "nothing"
    """What a good reply has: "nothing", an "etag", a "stream", or an XML root of this name."""
    handled: Collection[int] = ()
    """Statuses that reach the caller as a Refusal, unless they are transient."""
    subject: str | None = None
    """The key to name in messages, where it is not `key`."""
    attempts: int | None = None
    doubtful: bool = False
    """Set once an attempt has failed in a way that leaves open whether it took effect."""


@dataclass(slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    document: Element
    connection: Connection
    """The caller's to read and release, if the request expects a stream."""


class Backoff:
    def __init__(self, client: "Client", attempts: int | None = None) -> None:
        self._client, self._attempts = client, attempts or client.attempts
        self._failures, self._since = 0, 0.0

    def wait(self, at_least: float = 0.0) -> bool:
        """Count a failure, and sleep before the next attempt. False if there is none."""
        scope = current_scope()
        scope.check()
        self._failures += 1
        self._since = self._since or time.monotonic()
        if self._failures >= self._attempts or time.monotonic() - self._since > _PATIENCE_SECONDS:
            return False
        self._client.pool.counters.retries += 1
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1), 5.0)
        scope.sleep(max(at_least, pause * _jitter.uniform(0.5, 1)))
        return True


_jitter = random.SystemRandom()
"""The module's own generator is the trainer's, whose sequence a retry must not disturb."""


class Client:
    """The state that one process has for one bucket."""

    def __init__(
        self,
        address: Address,
        pool: Pool,
        credentials: Credentials | CredentialChain | None,
        attempts: int,
    ) -> None:
        self.address, self.pool, self.attempts = address, pool, attempts
        self._credentials = credentials
        self.clock_offset = 0.0
        self.checksums: Literal["untried", "verified", "rejected"] = "untried"

    def credentials(self, refused: Credentials | None = None) -> Credentials | None:
        source = self._credentials
        return source.get(refused=refused) if isinstance(source, CredentialChain) else source

    def call(self, request: Request) -> Reply:
        backoff, corrections = Backoff(self, request.attempts), 0
        while True:
            current_scope().check()
            address, credentials = self.address, self.credentials()
            target = address.path(request.key) + _query(request)
            headers = self._headers(request, address, target, credentials)
            try:
                return self._attempt(request, address, target, headers)
            except Refusal as refusal:
                if corrections < 4 and self._correct(refusal, address, credentials, headers):
                    corrections += 1
                    self.pool.counters.retries += 1
                    continue
                if not refusal.transient and refusal.status in request.handled:
                    raise
                request.doubtful = True
                pause = refusal.headers.get("retry-after", "")
                if not refusal.transient or not backoff.wait(min(_number(pause), 10)):
                    raise self.error(request, refusal) from None
            except ssl.SSLCertVerificationError as error:
                raise StoreError(
                    f"cannot trust {address.server.geturl()}: {error.verify_message}; check the "
                    "endpoint's name, and give a private CA in caSecretRef or AWS_CA_BUNDLE"
                ) from error
            except NETWORK_ERRORS as error:
                request.doubtful = True
                if not backoff.wait():
                    raise self.unreachable(request, error) from error

    def error(self, request: Request, refusal: Refusal) -> StoreError:
        return refusal.error(request.action, self.url(request))

    def unreachable(self, request: Request, error: Exception) -> UnavailableError:
        cause = printable(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        plain = getattr(error, "reason", None) == "WRONG_VERSION_NUMBER"
        remedy = (
            "it does not speak TLS; use http://" if plain else "check the endpoint and the network"
        )
        return UnavailableError(
            f"cannot {request.action} {self.url(request)}: no complete answer from "
            f"{self.address.server.geturl()} ({cause}); {remedy}"
        )

    def url(self, request: Request) -> str:
        return f"s3://{self.address.bucket}/{request.subject or request.key}"

    def _headers(
        self, request: Request, address: Address, target: str, credentials: Credentials | None
    ) -> dict[str, str]:
        headers = {"host": address.origin.netloc, **request.headers}
        body = request.body
        if body and body.crc32c is not None and self.checksums != "rejected":
            # A plain header: many stores reject the trailers of aws-chunked.
            headers[_CHECKSUM] = base64.b64encode(body.crc32c.to_bytes(4)).decode()
        if credentials:
            headers = signing.signed(
                request.method,
                target,
                headers,
                payload=signing.UNSIGNED if body else signing.EMPTY,
                credentials=credentials,
                region=address.region,
                now=time.time() + self.clock_offset,
            )
        if body or request.method in ("PUT", "POST"):
            headers["content-length"] = str(body.size if body else 0)
        headers.setdefault("user-agent", "piton")
        return headers

    def _attempt(
        self, request: Request, address: Address, target: str, headers: Mapping[str, str]
    ) -> Reply:
        connection = self.pool.take(address.origin)
        try:
            return self._exchange(connection, request, target, headers)
        except ConnectionError:
            if not connection.idle_since:
                raise
        # The server closed this connection while it lay idle, and probably its fellows too.
        current_scope().check()
        self.pool.drop_idle(address.origin)
        self.pool.counters.retries += 1
        request.doubtful = True
        return self._exchange(self.pool.take(address.origin), request, target, headers)

    def _exchange(
        self, connection: Connection, request: Request, target: str, headers: Mapping[str, str]
    ) -> Reply:
        # A retry reads the file with care, to tell a changed file from a faulty network.
        direct = self.checksums == "verified" and _CHECKSUM in headers and not request.doubtful
        try:
            response = connection.send(request.method, target, headers, request.body, direct)
            reply = Reply(response.status, response.headers, _NO_DOCUMENT, connection)
            if (
                request.expect == "stream"
                and reply.status in (200, 206)
                and "etag" in reply.headers
            ):
                return reply
            data = b"" if response.finished else _read_all(connection)
        except BaseException:
            connection.release()
            raise
        connection.release()
        _judge(request, reply, data)
        if _CHECKSUM in headers and reply.headers.get(_CHECKSUM) == headers[_CHECKSUM]:
            self.checksums = "verified"
        return reply

    def _correct(
        self,
        refusal: Refusal,
        address: Address,
        credentials: Credentials | None,
        headers: Mapping[str, str],
    ) -> bool:
        """Put right what the server objects to, if we can. A Location is never followed."""
        region = refusal.region
        if region and region != address.region and refusal.status in (301, 307, 400):
            if REGION.fullmatch(region):
                self.address = replace(address, region=region)
            return self.address != address
        if refusal.code == "RequestTimeTooSkewed" and "date" in refusal.headers:
            self.clock_offset = http_time(refusal.headers["date"]) - time.time()
            return True
        if refusal.forbidden:
            return self.credentials(refused=credentials) != credentials
        if (
            _CHECKSUM in headers
            and refusal.status in (400, 501)
            and refusal.code not in CHECKSUM_MISMATCH
            and (refusal.status == 501 or "checksum" in (refusal.code + refusal.message).lower())
        ):
            self.checksums = "rejected"
            return True
        return False


_NO_DOCUMENT = Element("")


def _judge(request: Request, reply: Reply, data: bytes) -> None:
    """Raise a Refusal unless the reply is what the request expects."""
    root = parse_xml(data) if data else None
    # A copy or a completion that fails late does so inside a reply that began with 200.
    if not 200 <= reply.status < 300 or (root is not None and root.tag == "Error"):
        raise Refusal.parse(reply.status, reply.headers, root)
    if root is not None and root.tag == request.expect:
        reply.document = root
    elif request.expect.endswith("Result") and not data.strip():
        raise Refusal(reply.status, "IncompleteBody", "the reply ended before its result")
    elif request.expect != "nothing" and not (request.expect == "etag" and "etag" in reply.headers):
        raise Refusal(reply.status, message="not an S3 reply")


def http_time(text: str) -> float:
    from email.utils import parsedate_to_datetime  # Slow to import.

    try:
        return parsedate_to_datetime(text).timestamp()
    except ValueError:
        return time.time()


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _query(request: Request) -> str:
    pairs = [f"{name}={quote(value, safe='')}" for name, value in request.query.items()]
    return "?" + "&".join(pairs) if pairs else ""


def _read_all(connection: Connection) -> bytes:
    data, buffer = bytearray(), memoryview(bytearray(16 * 1024))
    while count := connection.readinto(buffer):
        data += buffer[:count]
        if len(data) > _MAX_REPLY_BYTES:
            raise Refusal(200, message=f"a reply of more than {_MAX_REPLY_BYTES} bytes")
    return bytes(data)

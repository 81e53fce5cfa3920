"""Real S3 servers on loopback. Nothing here needs pytest.

with Minio() as minio:
    url = f"s3://{minio.make_bucket()}/run"
    subprocess.run(["piton", "ls", url], env=os.environ | minio.env)
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from piton.errors import StoreError
from piton.store import Credentials, S3Store
from piton.store.s3.client import Request
from piton.store.s3.replies import ErrorReply
from tests.support import tool
from tests.support.wait import until


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for sock in sockets:
            sock.bind(("127.0.0.1", 0))
        return [sock.getsockname()[1] for sock in sockets]


def free_port():
    return free_ports(1)[0]


class Server:
    """Its data is in `directory`, or else in a temporary one that `close` removes."""

    access_key = "piton-test"
    secret_key = "piton-test-secret"
    region = "us-east-1"
    ca_bundle = None

    def __init__(self, directory=None):
        self._temporary = directory is None
        self.directory = Path(directory or tempfile.mkdtemp(prefix="piton-s3-"))
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.process = None

    @property
    def endpoint(self):
        return f"{'https' if self.ca_bundle else 'http'}://127.0.0.1:{self.port}"

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        } | ({"AWS_CA_BUNDLE": self.ca_bundle} if self.ca_bundle else {})

    def store(self, url, **options):
        """A store that talks straight to this server, whatever the environment says."""
        defaults = {
            "endpoint": self.endpoint,
            "region": self.region,
            "credentials": Credentials(self.access_key, self.secret_key),
            "verify": self.ca_bundle or True,
        }
        return S3Store(url, **defaults | options)

    def make_bucket(self, name=None):
        name = name or f"test-{secrets.token_hex(6)}"
        self.store(f"s3://{name}").client.call(Request("create", "PUT"))
        return name

    def start(self):
        """Also after `stop`: the port and the data are the same."""
        command, env = self._command()
        with (self.directory / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env={"PATH": os.environ["PATH"], "HOME": str(self.directory)} | env,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            until(self._ready, timeout=120, interval=0.05)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def close(self):
        self.stop()
        if self._temporary:
            shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()

    def _ready(self):
        if self.process.poll() is not None:
            log = (self.directory / "server.log").read_text(errors="replace")
            raise RuntimeError(f"{self.process.args[0]} exited:\n{log[-2000:]}")
        store = self.store("s3://ready", attempts=1, timeout=5)
        try:
            store.client.call(Request("create", "PUT", handled=(409,)))
        except StoreError:
            return False
        except ErrorReply:
            pass
        try:
            store.put("ready", b"yes")
        except StoreError:
            return False
        return True

    def _command(self):
        raise NotImplementedError


class Minio(Server):
    """With `tls`, it has a private CA, in `ca_bundle`. `settings` are MINIO_* variables."""

    def __init__(self, directory=None, *, tls=False, settings=None):
        super().__init__(directory)
        self._settings = settings or {}
        self.region = self._settings.get("MINIO_SITE_REGION", self.region)
        if tls:
            self.ca_bundle = str(_make_certificates(self.directory / "certs"))

    def _command(self):
        command = [tool("minio"), "server", "data", "--quiet", "--certs-dir", "certs"]
        return [*command, "--address", f"127.0.0.1:{self.port}"], {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CI_CD": "on",
        } | self._settings


class Seaweed(Server):
    def _command(self):
        keys = {"accessKey": self.access_key, "secretKey": self.secret_key}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        names.append("s3.port.grpc")
        ports = dict(zip(names, free_ports(len(names)), strict=True)) | {"s3.port": self.port}
        flags = (
            "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.ip.bind=127.0.0.1 -s3.config=s3.json "
            "-s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock "
            "-master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=256 "
            "-volume.max=100 -volume.minFreeSpace=0"
        )
        return [
            tool("weed"),
            "server",
            *flags.split(),
            *(f"-{n}={p}" for n, p in ports.items()),
        ], {}


def _make_certificates(directory):
    directory.mkdir(exist_ok=True)
    new = ["openssl", "req", "-x509", "-days", "2", "-nodes", "-newkey", "ec"]
    new += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]
    authority = "-subj /CN=piton-test-ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign"
    server = (
        "-subj /CN=localhost -keyout private.key -out public.crt -CA ca.crt -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1,DNS:store.test -addext basicConstraints=CA:FALSE"
    )
    for arguments in (authority, server):
        subprocess.run(new + arguments.split(), cwd=directory, check=True, capture_output=True)
    return directory / "ca.crt"

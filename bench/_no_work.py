"""The limit: the same bytes to or from the same server, unsigned, unhashed, and never written.

usage: _no_work.py up|down DIRECTORY URL
"""

import http.client
import os
import ssl
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

PART = 16 * 2**20
way, directory, url = sys.argv[1:]
scheme, _, host = os.environ["AWS_ENDPOINT_URL"].partition("://")
tls = scheme == "https" and ssl.create_default_context(cafile=os.environ["AWS_CA_BUNDLE"])
local = threading.local()


def connect():
    local.buffer = bytearray(256 * 1024)
    local.http = (
        http.client.HTTPSConnection(host, context=tls) if tls else http.client.HTTPConnection(host)
    )


def move(number, part):
    path, start, size = part
    target = f"/{url.removeprefix('s3://')}/{number}"
    if way == "down":
        local.http.request("GET", target)
    else:
        local.http.request("PUT", target, headers={"Content-Length": size})
        with open(path, "rb", buffering=0) as file:
            if tls:
                for offset in range(start, start + size, len(local.buffer)):
                    local.http.send(os.pread(file.fileno(), len(local.buffer), offset))
            else:
                local.http.sock.sendfile(file, start, size)
    response = local.http.getresponse()
    assert response.status == 200, response.read()
    while response.readinto(local.buffer):
        pass


paths = sorted(os.path.join(top, name) for top, _, names in os.walk(directory) for name in names)
sizes = {path: os.path.getsize(path) for path in paths}
parts = [(p, at, min(PART, size - at)) for p, size in sizes.items() for at in range(0, size, PART)]
with ThreadPoolExecutor(16 if max(sizes.values()) > 2**20 else 64, initializer=connect) as pool:
    list(pool.map(move, range(len(parts)), parts))

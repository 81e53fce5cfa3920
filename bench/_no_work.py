"""The limit: the same bytes to or from the same server, unsigned, unhashed, and never written.

usage: _no_work.py up|down DIRECTORY URL
"""

import os
import sys
from functools import partial

import pycurl

PART = 16 * 2**20
way, directory, url = sys.argv[1:]
base = f"{os.environ['AWS_ENDPOINT_URL']}/{url.removeprefix('s3://')}"
paths = sorted(os.path.join(top, name) for top, _, names in os.walk(directory) for name in names)
sizes = {path: os.path.getsize(path) for path in paths}
parts = [(p, at, min(PART, size - at)) for p, size in sizes.items() for at in range(0, size, PART)]
multi, files = pycurl.CurlMulti(), {}


def start(curl):
    path, offset, size = parts.pop()
    curl.setopt(pycurl.URL, f"{base}/{len(parts)}")
    if way == "up":
        files[curl] = os.open(path, os.O_RDONLY)
        os.lseek(files[curl], offset, os.SEEK_SET)
        curl.setopt(pycurl.UPLOAD, True)
        curl.setopt(pycurl.INFILESIZE_LARGE, size)
        curl.setopt(pycurl.READFUNCTION, partial(os.read, files[curl]))
    multi.add_handle(curl)


left = len(parts)
for _ in range(min(left, 16 if max(sizes.values()) > 2**20 else 64)):
    curl = pycurl.Curl()
    curl.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
    curl.setopt(pycurl.HTTPHEADER, ["Expect:"])
    curl.setopt(pycurl.WRITEFUNCTION, len)
    curl.setopt(pycurl.BUFFERSIZE, 32 * 1024)
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        curl.setopt(pycurl.CAINFO, bundle)
    start(curl)
while left:
    multi.perform()
    _, done, failed = multi.info_read()
    assert not failed, failed
    for curl in done:
        assert curl.getinfo(pycurl.RESPONSE_CODE) == 200
        multi.remove_handle(curl)
        left -= 1
        if curl in files:
            os.close(files.pop(curl))
        if parts:
            start(curl)
    if not done and multi.timeout():
        multi.select(0.05)

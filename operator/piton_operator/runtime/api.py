"""The few requests that the operator makes of the API server. kopf does the watching."""

import asyncio
import functools
import json
import os
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import aiohttp
import kopf

from piton_operator import names
from piton_operator.names import Object
from piton_operator.runtime import metrics

PAGE_SIZE = 50
GENTLE_PAGE_SIZE, GENTLE_PAUSE = 5, 0.05
"""The webhook waits while a page is decoded."""
GENTLE_SECONDS = 60
"""After that a listing hurries, since its token expires in five minutes."""
LOGIN_SECONDS = 60
TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=5)


class Kind(NamedTuple):
    group: str
    version: str
    plural: str

    def path(self, namespace: str | None, name: str | None = None) -> str:
        root = f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{self.plural}" + (f"/{name}" if name else "")


TRAINING_JOBS = Kind(names.GROUP, names.VERSION, names.PLURAL)
JOBS = Kind("batch", "v1", "jobs")
PODS = Kind("", "v1", "pods")
SERVICES = Kind("", "v1", "services")
EVENTS = Kind("", "v1", "events")


class ApiError(Exception):
    """A refusal. Its code is 0 when there was no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def login(kubeconfig: str | None, settings: kopf.OperatorSettings) -> kopf.ConnectionInfo:
    """The named kubeconfig, or else the pod's account. Never a kubeconfig found by chance."""
    if kubeconfig:
        os.environ["KUBECONFIG"] = kubeconfig
        info = kopf.login_with_kubeconfig(settings=settings)
    else:
        info = kopf.login_with_service_account(settings=settings)
    if info is None:
        raise kopf.LoginError("No service account is mounted; outside a pod, give --kubeconfig.")
    return info


class Api:
    def __init__(self, kubeconfig: str | None, settings: kopf.OperatorSettings) -> None:
        self._login = functools.partial(login, kubeconfig, settings)
        self._info, self._logged_in = self._login(), time.monotonic()
        connector = aiohttp.TCPConnector(ssl=self._info.as_ssl_context())
        self._session = aiohttp.ClientSession(connector=connector, timeout=TIMEOUT)

    async def close(self) -> None:
        await self._session.close()

    async def request(
        self, method: str, path: str, body: Object | None = None, **params: str
    ) -> Object:
        if time.monotonic() - self._logged_in > LOGIN_SECONDS:  # Tokens rotate.
            self._info, self._logged_in = self._login(), time.monotonic()
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {**self._info.as_http_headers(), "Content-Type": kind}
        metrics.REQUESTS.labels("DRYRUN" if "dryRun" in params else method).inc()
        try:
            async with self._session.request(
                method, self._info.server + path, json=body, params=params, headers=headers
            ) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"{method} {path}: no answer: {error!r}") from error
        is_json = response.content_type == "application/json"
        answer: Object = json.loads(text) if is_json else {"message": text.strip()}
        if not response.ok:
            raise ApiError(response.status, answer.get("message", f"{method} {path} failed"))
        return answer

    async def get(
        self, kind: Kind, namespace: str, name: str, *, cached: bool = False
    ) -> Object | None:
        """`cached` lets the API server answer from memory, which may be a moment behind etcd."""
        params = {"resourceVersion": "0"} if cached else {}
        try:
            return await self.request("GET", kind.path(namespace, name), None, **params)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def list(
        self, kind: Kind, namespace: str | None, selector: str, *, gently: bool = False
    ) -> AsyncIterator[Object]:
        """`gently` leaves room for the webhook, both here and in the API server."""
        params = {"labelSelector": selector}
        hurry_at = time.monotonic() + GENTLE_SECONDS
        while True:
            gently = gently and time.monotonic() < hurry_at
            params["limit"] = str(GENTLE_PAGE_SIZE if gently else PAGE_SIZE)
            page = await self.request("GET", kind.path(namespace), None, **params)
            for item in page["items"]:
                yield item
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]
            await asyncio.sleep(GENTLE_PAUSE if gently else 0)

    async def create(self, kind: Kind, body: Object, **params: str) -> Object:
        path = kind.path(body["metadata"]["namespace"])
        return await self.request("POST", path, body, fieldValidation="Strict", **params)

    async def delete(self, kind: Kind, body: Object) -> Object | None:
        """Delete that very object. Gives it back if it is still there, ending."""
        metadata = body["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}, "propagationPolicy": "Background"}
        path = kind.path(metadata["namespace"], metadata["name"])
        try:
            answer = await self.request("DELETE", path, options)
        except ApiError as error:
            if error.code in (404, 409):
                return None
            raise
        return answer if "deletionTimestamp" in answer.get("metadata", {}) else None

"""The operator's loops. Every replica keeps the cache current, and the leader acts on jobs."""

import asyncio
import logging
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from piton_operator import names
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.names import PODS, TRAINING_JOBS
from piton_operator.runtime import metrics
from piton_operator.runtime.api import Api, ApiError
from piton_operator.runtime.cache import KINDS, ObjectCache
from piton_operator.runtime.election import Election
from piton_operator.runtime.poller import StatusPoller
from piton_operator.runtime.queue import WorkQueue
from piton_operator.runtime.reconciler import Reconciler

log = logging.getLogger(__name__)

WORKERS = 16


@dataclass(frozen=True)
class OperatorOptions:
    kubeconfig: str | None
    namespaces: tuple[str, ...]
    lease: str | None
    address: str | None
    port: int
    webhook_port: int
    webhook_certificates: Path | None
    resync_seconds: float


class Controller:
    def __init__(self, api: Api, options: OperatorOptions, defaults: SidecarDefaults) -> None:
        self.api, self.options, self.defaults = api, options, defaults
        self._queue: WorkQueue | None = None
        """Only the leader has one."""
        self.cache = ObjectCache(lambda key: self._queue.wake(key) if self._queue else None)
        self._namespaces = options.namespaces or (None,)

    async def first_sync(self) -> None:
        """Also waits for the CRD, which kopf looks for only once."""
        while not await self._resync():
            await asyncio.sleep(1)

    async def run(self) -> None:
        server = await self._serve_metrics()
        lease, identity = self.options.lease, f"{socket.gethostname()}_{secrets.token_hex(4)}"
        lead = Election(self.api, lease, identity, self._lead).run if lease else self._lead
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(lead())
                while True:
                    await asyncio.sleep(self.options.resync_seconds)
                    await self._resync()
        finally:
            await server.cleanup()

    async def _lead(self) -> None:
        self._queue = queue = WorkQueue()
        poller = StatusPoller(self.cache, queue.wake)
        webhook = self.options.webhook_certificates is not None
        reconciler = Reconciler(self.api, self.cache, poller, self.defaults, webhook=webhook)
        for kind in (TRAINING_JOBS, PODS):
            for key, _ in self.cache.all(kind):
                queue.wake(key)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(poller.run())
                for _ in range(WORKERS):
                    tasks.create_task(queue.work(reconciler.reconcile))
        finally:
            self._queue = None

    async def _resync(self) -> bool:
        """List everything. A watch that starts again says nothing of what was deleted meanwhile."""
        for namespace in self._namespaces:
            try:
                for kind in KINDS:
                    cached = self.cache.all(kind)
                    known = [body for key, body in cached if namespace in (None, key.namespace)]
                    selector = "" if kind == TRAINING_JOBS else names.JOB_LABEL
                    await self.cache.replace(kind, known, self.api.list(kind, namespace, selector))
            except ApiError as error:
                log.warning("Cannot list %s, and will try again: %s", kind.plural, error)
                # A deleted namespace takes our Role with it. The others are still served.
                if not (namespace and error.code == 403):
                    return False
            else:
                await self._find_pods_without_sidecar(namespace)
        metrics.LAST_RESYNC.set_to_current_time()
        return True

    async def _find_pods_without_sidecar(self, namespace: str | None) -> None:
        """Label the pods that missed the webhook, so that the watch and the status show them."""
        selector = f"{names.ATTACH_LABEL},!{names.JOB_LABEL}"
        try:
            async for pod in self.api.list(PODS, namespace, selector):
                labels = {names.JOB_LABEL: pod["metadata"]["labels"][names.ATTACH_LABEL]}
                await self.api.patch_metadata(PODS, pod, labels=labels)
        except ApiError as error:
            log.warning("Cannot label the pods that have no sidecar, and will try again: %s", error)

    async def _serve_metrics(self) -> web.AppRunner:
        async def health(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        # Jobs are reported by the leader alone, or each would count twice.
        metrics.LEADER.set_function(lambda: self._queue is not None)
        metrics.REGISTRY.register(
            metrics.JobMetrics(lambda: [b for _, b in self.cache.all(TRAINING_JOBS) if self._queue])
        )
        app = web.Application()
        scrape = make_aiohttp_handler(metrics.REGISTRY)
        app.add_routes([web.get("/healthz", health), web.get("/metrics", scrape)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, self.options.address, self.options.port).start()
        return runner

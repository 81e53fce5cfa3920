"""The operator's parts, and the loops that keep them going."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from piton_operator import names
from piton_operator.builders.containers import SidecarDefaults
from piton_operator.runtime import metrics
from piton_operator.runtime.api import TRAINING_JOBS, Api, ApiError, Kind
from piton_operator.runtime.cache import KINDS, ObjectCache
from piton_operator.runtime.poller import StatusPoller
from piton_operator.runtime.queue import WorkQueue
from piton_operator.runtime.reconciler import Reconciler
from piton_operator.runtime.webhook import Webhook

log = logging.getLogger(__name__)

WORKERS = 16


@dataclass(frozen=True)
class OperatorOptions:
    kubeconfig: str | None
    namespaces: tuple[str, ...]
    address: str | None
    port: int
    webhook_port: int
    webhook_certificates: Path | None
    resync_seconds: float


class Controller:
    def __init__(self, api: Api, options: OperatorOptions, defaults: SidecarDefaults) -> None:
        self._api, self.options = api, options
        self._queue = WorkQueue()
        self.cache = ObjectCache(self._queue.wake)
        self._poller = StatusPoller(self.cache, self._queue.wake)
        self._webhook = Webhook(api, defaults)
        webhook = options.webhook_certificates is not None
        self._reconciler = Reconciler(api, self.cache, self._poller, defaults, webhook=webhook)

    async def first_sync(self) -> None:
        """Also waits for the CRD, which kopf looks for only once."""
        while not await self._resync(gently=False):
            await asyncio.sleep(1)

    async def run(self) -> None:
        server = await self._serve()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._poller.run())
                tasks.create_task(self._serve_webhook())
                for _ in range(WORKERS):
                    tasks.create_task(self._queue.work(self._reconciler.reconcile))
                while True:
                    await asyncio.sleep(self.options.resync_seconds)
                    await self._resync(gently=True)
        finally:
            await server.cleanup()

    async def _resync(self, *, gently: bool) -> bool:
        """List everything. A watch that starts again says nothing of what was deleted meanwhile."""
        for namespace in self.options.namespaces or [None]:
            try:
                for kind in KINDS:
                    await self._relist(kind, namespace, gently=gently)
            except ApiError as error:
                log.warning("Cannot list %s: %s", kind.plural, error)
                # A deleted namespace takes our Role with it. The others are still served.
                if not (namespace and error.code == 403):
                    return False
        metrics.LAST_RESYNC.set_to_current_time()
        return True

    async def _relist(self, kind: Kind, namespace: str | None, *, gently: bool) -> None:
        known = [body for key, body in self.cache.all(kind) if namespace in (None, key.namespace)]
        selector = "" if kind == TRAINING_JOBS else names.JOB_LABEL
        await self.cache.replace(
            kind, known, self._api.list(kind, namespace, selector, gently=gently)
        )

    async def _serve_webhook(self) -> None:
        if directory := self.options.webhook_certificates:
            server = kopf.WebhookServer(
                addr=self.options.address,
                port=self.options.webhook_port,
                certfile=directory / "tls.crt",
                pkeyfile=directory / "tls.key",
            )
            await self._webhook.serve(server)

    async def _serve(self) -> web.AppRunner:
        async def health(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def scrape(_: web.Request) -> web.Response:
            headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            return web.Response(body=generate_latest(metrics.REGISTRY), headers=headers)

        metrics.REGISTRY.register(
            metrics.JobMetrics(
                lambda: (body for _, body in self.cache.all(TRAINING_JOBS) if body.get("status"))
            )
        )
        app = web.Application()
        app.add_routes([web.get("/healthz", health), web.get("/metrics", scrape)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, self.options.address, self.options.port).start()
        return runner

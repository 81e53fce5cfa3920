"""kopf's side: watches that feed the cache.

Only event handlers are used. They keep no state on objects and add no finalizer, so a deletion
never waits for the operator.
"""

import itertools
from typing import Any

import kopf

from piton_operator import names
from piton_operator.runtime.api import EVENTS, PAGE_SIZE, TRAINING_JOBS, Kind, login
from piton_operator.runtime.cache import KINDS
from piton_operator.runtime.controller import Controller, OperatorOptions

WARNINGS = "type=Warning,reason!=Unhealthy,reason!=BackOff,reason!=FailedScheduling"


def make_settings(options: OperatorOptions) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.queueing.idle_timeout = 1
    settings.networking.connect_timeout = 5
    settings.networking.request_timeout = 30
    settings.networking.error_backoffs = itertools.repeat(2)
    # A watch that hangs without closing is cut off by the client.
    settings.watching.server_timeout = max(1, int(options.resync_seconds / 4))
    settings.watching.client_timeout = settings.watching.server_timeout + 2
    settings.watching.reconnect_backoff = 0.5
    settings.watching.chunk_size = PAGE_SIZE
    for kind in KINDS:
        if kind != TRAINING_JOBS:
            settings.watching.label_selectors[kind] = names.JOB_LABEL
    settings.watching.field_selectors[EVENTS] = WARNINGS
    return settings


def make_registry(controller: Controller) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    @kopf.on.login(registry=registry)
    async def log_in(settings: kopf.OperatorSettings, **_: Any) -> kopf.ConnectionInfo:
        return login(controller.options.kubeconfig, settings)

    @kopf.on.event(*EVENTS, registry=registry)
    async def warning_event(event: Any, **_: Any) -> None:
        if event["type"] != "DELETED":
            controller.cache.put_warning_event(event["object"])

    for kind in KINDS:
        _watch(kind, controller, registry)
    return registry


def _watch(kind: Kind, controller: Controller, registry: kopf.OperatorRegistry) -> None:
    @kopf.on.event(*kind, id=kind.plural, registry=registry)
    async def seen(event: Any, **_: Any) -> None:
        # Also sent when an object merely loses our label, so it is not buried.
        if event["type"] == "DELETED":
            controller.cache.forget(kind, event["object"]["metadata"]["uid"])
        else:
            controller.cache.put(kind, event["object"])

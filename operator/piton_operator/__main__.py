"""`python -m piton_operator`. The chart sets the flags."""

import asyncio
import gc
import json
import logging
import os
from pathlib import Path
from typing import Any

import click
import kopf

from piton_operator.builders.containers import DEFAULT_RESOURCES, SidecarDefaults
from piton_operator.runtime.api import PODS, Api
from piton_operator.runtime.controller import Controller, OperatorOptions
from piton_operator.runtime.handlers import make_registry, make_settings

log = logging.getLogger("piton_operator")


@click.command()
@click.option("--kubeconfig", help="Outside a pod: the cluster to serve.")
@click.option("--namespace", "namespaces", multiple=True, help="Serve only these. Repeatable.")
@click.option("--address", help="Where to listen. By default, everywhere.")
@click.option("--port", default=8080, help="For /healthz and /metrics.")
@click.option("--webhook-port", default=9443)
@click.option(
    "--webhook-certificates",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A directory with tls.crt and tls.key. Without it there is no webhook.",
)
@click.option("--resync-seconds", type=click.FloatRange(min=1), default=120)
@click.option("--sidecar-image", help="By default, the image of the operator's own pod.")
@click.option("--sidecar-pull-policy", default="IfNotPresent")
@click.option("--sidecar-pull-secret", multiple=True)
@click.option("--sidecar-resources", type=json.loads, default=json.dumps(DEFAULT_RESOURCES))
@click.option("--log-format", type=click.Choice(["plain", "json"]), default="plain")
def main(log_format: str, **flags: Any) -> None:
    """Run the TrainingJob operator."""
    as_json = log_format == "json"
    kopf.configure(log_format=kopf.LogFormat.JSON if as_json else kopf.LogFormat.FULL)
    for chatty in ("kopf", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    sidecar = {
        "image": flags.pop("sidecar_image"),
        "pull_policy": flags.pop("sidecar_pull_policy"),
        "pull_secrets": flags.pop("sidecar_pull_secret"),
        "resources": flags.pop("sidecar_resources"),
        "log_format": log_format,
    }
    if not sidecar["image"] and "POD_NAME" not in os.environ:
        raise click.UsageError("outside a pod, give --sidecar-image")
    try:
        asyncio.run(operate(OperatorOptions(**flags), sidecar))
    except kopf.LoginError as error:
        raise click.ClickException(str(error)) from None


async def operate(options: OperatorOptions, sidecar: dict[str, Any]) -> None:
    settings = make_settings(options)
    api = Api(options.kubeconfig, settings)
    try:
        sidecar["image"] = sidecar["image"] or await own_image(api)
        controller = Controller(api, options, SidecarDefaults(**sidecar))
        # A full collection stalls the webhook. It need not walk the modules, and the short-lived
        # objects of a listing's page must not bring one about.
        gc.freeze()
        gc.set_threshold(10_000)
        await controller.first_sync()
        log.info("Serving %s", ", ".join(options.namespaces) or "all namespaces")
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(controller.run())
            await kopf.operator(
                registry=make_registry(controller),
                settings=settings,
                standalone=True,
                clusterwide=not options.namespaces,
                namespaces=options.namespaces,
            )
            work.cancel()
    finally:
        await api.close()


async def own_image(api: Api) -> str:
    """So that kustomize, or a registry mirror's webhook, changes both images at once."""
    path = PODS.path(os.environ["POD_NAMESPACE"], os.environ["POD_NAME"])
    containers = (await api.request("GET", path))["spec"]["containers"]
    return str(next(item["image"] for item in containers if item["name"] == "operator"))


if __name__ == "__main__":
    main()

"""Refuses the changes to a remote store that cannot be sent to scratch."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from ...base.imports import after_import
from ...base.patches import Function, Layer, Patches
from ...recording.guard_plan import GuardPlan

_S3_READS = ("Get", "List", "Head", "Select", "CreateSession")
# How the clients of the Hugging Face hub, Google Cloud Storage and Azure's blobs name themselves.
_STORE_CLIENTS = re.compile(r"\bhf_hub/|\bgcloud-python/|\bpython-gcsfs/|\bazsdk-python-storage")
_POSTS_THAT_READ = re.compile(r"/paths-info/|/validate-yaml|/chat/completions|/hf-inference/")
# Its server's address can also be given in the script, which overrides the variable.
_MLFLOW = "/api/2.0/mlflow"


def install(plan: GuardPlan) -> None:
    patches = Patches(Layer.GUARD)
    # aiobotocore's is a coroutine, which the wrapper hands on.
    for client in ("botocore.client:BaseClient", "aiobotocore.client:AioBaseClient"):
        patches.add(f"{client}._make_api_call", functools.partial(_refusing_changes_to_s3, plan))
    for client in ("requests:Session", "httpx:Client", "httpx:AsyncClient", "httpx2:Client", "httpx2:AsyncClient"):
        patches.add(f"{client}.send", functools.partial(_refusing_uploads, plan))
    patches.add("aiohttp:ClientSession._request", functools.partial(_refusing_aiohttp_uploads, plan))
    after_import("mlflow", _keep_mlflow_local)


def _refusing_changes_to_s3(plan: GuardPlan, original: Function) -> Function:
    @functools.wraps(original)
    def call(client: Any, operation: str, parameters: dict[str, object]) -> object:
        if client.meta.service_model.service_name == "s3" and not operation.startswith(_S3_READS):
            raise plan.refuse("upload", f"s3://{parameters.get('Bucket', '')}/{parameters.get('Key', '')}")
        return original(client, operation, parameters)

    return call


def _refusing_uploads(plan: GuardPlan, original: Function) -> Function:
    @functools.wraps(original)
    def send(client: object, request: Any, *args: object, **options: object) -> object:
        _check_request(plan, request.method, request.url, request.headers)
        return original(client, request, *args, **options)

    return send


def _refusing_aiohttp_uploads(plan: GuardPlan, original: Function) -> Function:
    @functools.wraps(original)
    def request(session: object, method: str, url: object, **options: Any) -> object:
        _check_request(plan, method.upper(), url, dict(options.get("headers") or ()))
        return original(session, method, url, **options)

    return request


def _check_request(plan: GuardPlan, method: str, address: object, headers: Mapping[str, object]) -> None:
    if method in ("GET", "HEAD", "OPTIONS"):
        return
    url = urlsplit(str(address))
    is_of_store = _STORE_CLIENTS.search(str(headers.get("User-Agent", "")))
    is_of_mlflow = _MLFLOW in url.path and not url.path.endswith(("search", "get-latest-versions"))
    if is_of_mlflow or (is_of_store and not _POSTS_THAT_READ.search(url.path)):
        raise plan.refuse("upload", f"{url.scheme}://{url.hostname}{url.path}")


def _keep_mlflow_local(mlflow: Any) -> None:
    local, set_uri = os.environ.get("MLFLOW_TRACKING_URI"), mlflow.set_tracking_uri
    mlflow.set_tracking_uri = functools.wraps(set_uri)(lambda uri: set_uri(local))

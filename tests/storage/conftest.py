import asyncio
import time
from types import SimpleNamespace

import pytest

from ray_bpe.storage import requests

import stores


def hurried(module, sleep):
    return SimpleNamespace(**vars(module) | {"sleep": sleep})


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(requests, "BACKOFF_SECONDS", (0, 0))


@pytest.fixture(scope="session")
def s3_address():
    with stores.s3_server() as address:
        yield address


@pytest.fixture(params=["s3", "http", "http-dated", "hf", "gcs", "azure"])
def store(request, monkeypatch):
    """Each kind of store in turn, with its real client, whose own retries take no time."""
    match request.param:
        case "s3":
            server = stores.S3Proxy(request.getfixturevalue("s3_address"))
        case "http" | "http-dated":
            server = stores.Web("ETag" if request.param == "http" else "Last-Modified")
        case "hf":
            pytest.importorskip("huggingface_hub")
            monkeypatch.setattr("huggingface_hub.utils._http.time", hurried(time, lambda _: None))
            server = stores.Hub()
        case "gcs":
            # With this on, gcsfs asks Google about each bucket, whatever the endpoint.
            monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
            retry = pytest.importorskip("gcsfs.retry")
            monkeypatch.setattr(retry, "asyncio", hurried(asyncio, lambda _: asyncio.sleep(0)))
            server = stores.Gcs()
        case "azure":
            pytest.importorskip("adlfs")
            policy = "azure.storage.blob._shared.policies.StorageRetryPolicy"
            monkeypatch.setattr(f"{policy}.increment", lambda *_, **__: False)
            server = stores.Azure()
    with server:
        yield server

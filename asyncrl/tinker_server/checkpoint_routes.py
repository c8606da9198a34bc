"""The routes that list, delete and download checkpoints."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from asyncrl.runtime.errors import UserError
from asyncrl.session.choosing import choose
from asyncrl.tinker_server import messages
from asyncrl.tinker_server.checkpoints import (
    CHECKPOINT_TYPES,
    FOR_SAMPLER,
    STATE,
    CheckpointRecord,
    RunRecord,
    TinkerPath,
    expiry,
    now,
)
from asyncrl.tinker_server.context import Context
from asyncrl.tinker_server.errors import NotFound
from asyncrl.tinker_server.messages import Page, parse
from asyncrl.tinker_server.results import Reply
from asyncrl.weights.adapter import PEFT_CONFIG_FILE, WEIGHTS_FILE

log = logging.getLogger(__name__)

DOWNLOAD_ROUTE = "/download/{run}/{kind}/{name}/{file}"
"""The SDK fetches a file without its key, so this route takes a signature in its place."""

_CHECKPOINT = "training_runs/{run}/checkpoints/{kind}/{name}"
_DOWNLOADABLE = [name + suffix for name in (PEFT_CONFIG_FILE, WEIGHTS_FILE) for suffix in ("", ".age")]
_SIGNED_FOR = timedelta(hours=1)


class CheckpointRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context.store

    def routes(self) -> list[tuple[str, str, Any]]:
        handlers: list[tuple[str, str, Callable[[web.Request, bytes], Reply]]] = [
            ("GET", "training_runs", self._list_runs),
            ("GET", "training_runs/{run}", self._get_run),
            ("GET", "training_runs/{run}/checkpoints", self._list_checkpoints),
            ("GET", "checkpoints", self._list_all_checkpoints),
            ("POST", "weights_info", self._weights_info),
            ("DELETE", _CHECKPOINT, self._delete),
            ("PUT", f"{_CHECKPOINT}/ttl", self._set_ttl),
            ("GET", f"{_CHECKPOINT}/external_weights_urls", self._download_urls),
        ]
        return [(method, path, partial(_in_thread, handler)) for method, path, handler in handlers]

    async def download(self, request: web.Request) -> web.StreamResponse:
        path = _path_of(request)
        name = request.match_info["file"]
        expires = request.query.get("expires", "")
        given = request.query.get("signature", "").encode(errors="replace")
        is_signed = hmac.compare_digest(given, self._signature(path, name, expires).encode())
        if not is_signed or int(expires) < now().timestamp():
            return web.json_response({"detail": "The link is wrong, or has expired. Ask for a new one."}, status=403)
        return web.FileResponse(self._store.folder(path) / name)

    def _list_runs(self, request: web.Request, body: bytes) -> Reply:
        runs, cursor = _page(request, self._store.runs())
        described = []
        for run in runs:
            try:
                described.append(self._described_run(run))
            except UserError as error:
                log.warning("%s is not listed: %s", run, error)
        return {"training_runs": described, "cursor": cursor}

    def _get_run(self, request: web.Request, body: bytes) -> Reply:
        return self._described_run(request.match_info["run"])

    def _list_checkpoints(self, request: web.Request, body: bytes) -> Reply:
        run = request.match_info["run"]
        self._store.run(run)  # This raises for an unknown run.
        return {"checkpoints": [self._described(*each) for each in self._store.checkpoints(run).items()]}

    def _list_all_checkpoints(self, request: web.Request, body: bytes) -> Reply:
        records: dict[TinkerPath, CheckpointRecord] = {}
        for run in self._store.runs():
            with suppress(UserError):  # The run is a link.
                records |= self._store.checkpoints(run)
        paths, cursor = _page(request, sorted(records, key=lambda path: records[path].time, reverse=True))
        return {"checkpoints": [self._described(path, records[path]) for path in paths], "cursor": cursor}

    def _weights_info(self, request: web.Request, body: bytes) -> Reply:
        path = TinkerPath.parse(parse(messages.OfCheckpoint, body).tinker_path)
        rank = choose(str(self._store.folder(path)), None).peft_config["r"]
        base_model = self._run_record(path.run).base_model
        return {"base_model": base_model, "is_lora": True, "lora_rank": rank, "train_unembed": False}

    def _delete(self, request: web.Request, body: bytes) -> Reply:
        self._store.delete(_path_of(request))
        return {}

    def _set_ttl(self, request: web.Request, body: bytes) -> Reply:
        self._store.set_expiry(_path_of(request), expiry(parse(messages.SetTtl, body).ttl_seconds))
        return {}

    def _download_urls(self, request: web.Request, body: bytes) -> Reply:
        path = _path_of(request)
        folder = self._store.folder(path)
        expires_at = now() + _SIGNED_FOR
        expires = str(int(expires_at.timestamp()))
        origin = request.url.origin()
        if request.headers.get("X-Forwarded-Proto") == "https":  # A proxy in front of the server has the certificate.
            origin = origin.with_scheme("https")
        urls = {}
        for name in _DOWNLOADABLE:
            if (folder / name).is_file() and not (folder / name).is_symlink():
                route = DOWNLOAD_ROUTE.format(run=path.run, kind=path.kind, name=path.name, file=name)
                query = {"expires": expires, "signature": self._signature(path, name, expires)}
                urls[name] = str(origin.with_path(route).with_query(query))
        return {"urls": urls, "expires": expires_at.isoformat()}

    def _signature(self, path: TinkerPath, file: str, expires: str) -> str:
        signed = repr((str(path), file, expires)).encode()
        return hmac.new(self._context.key.encode(), signed, hashlib.sha256).hexdigest()

    def _run_record(self, run: str) -> RunRecord:
        return self._store.run(run) or RunRecord(base_model=self._context.models.name)

    def _described_run(self, run: str) -> dict[str, Any]:
        record = self._run_record(run)
        checkpoints = self._store.checkpoints(run)
        newest = {path.kind: (path, checkpoints[path]) for path in reversed(checkpoints)}
        last_time = max([record.time, *(each.time for each in checkpoints.values())])
        return {
            "training_run_id": run,
            "base_model": record.base_model,
            "model_owner": "asyncrl",
            "is_lora": True,
            "lora_rank": record.lora_rank,
            "last_request_time": last_time.isoformat(),
            "last_checkpoint": self._described(*newest[STATE]) if STATE in newest else None,
            "last_sampler_checkpoint": self._described(*newest[FOR_SAMPLER]) if FOR_SAMPLER in newest else None,
            "user_metadata": record.user_metadata,
        }

    def _described(self, path: TinkerPath, record: CheckpointRecord) -> dict[str, Any]:
        size = None
        with suppress(NotFound, OSError):  # It has just been deleted.
            size = sum(file.stat().st_size for file in self._store.folder(path).iterdir())
        return record.model_dump(mode="json", exclude={"format"}) | {
            "checkpoint_id": f"{path.kind}/{path.name}",
            "checkpoint_type": CHECKPOINT_TYPES[path.kind],
            "tinker_path": str(path),
            "size_bytes": size,
        }


async def _in_thread(handler: Callable[[web.Request, bytes], Reply], request: web.Request) -> Reply:
    return await asyncio.to_thread(handler, request, await request.read())


def _path_of(request: web.Request) -> TinkerPath:
    return TinkerPath(request.match_info["run"], request.match_info["kind"], request.match_info["name"])


def _page(request: web.Request, items: list[Any]) -> tuple[list[Any], dict[str, int]]:
    """Returns the items that the query's `limit` and `offset` choose, and the cursor that describes them."""
    try:
        page = Page.model_validate(dict(request.query))
    except ValidationError:
        raise UserError("limit and offset are whole numbers from 0 up.") from None
    return items[page.offset : page.offset + page.limit], page.model_dump() | {"total_count": len(items)}

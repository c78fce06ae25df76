"""Around every route: the root path, CORS, request ids, status counts and the access log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Mapping
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, generate_latest

from tokenjet.server.exchange import Exchange
from tokenjet.server.gate import PROBES, Gate
from tokenjet.server.settings import ServerSettings

logger = logging.getLogger("tokenjet.access")

_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
_CLIENT_LEFT = 499  # nginx's status for it
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_HEADER_NAMES = re.compile(r"[ -~]{1,4096}")


class OuterExchange(Exchange, Protocol):
    client: str  # the peer's address


class Middleware:
    """Goes once around the outermost `Gate`, in any web framework."""

    def __init__(self, gate: Gate, settings: ServerSettings) -> None:
        self._gate, self._settings = gate, settings
        self._routes = dict.fromkeys(path.rstrip("/") for path in (*gate.paths, *PROBES))
        self._registry = CollectorRegistry()
        labels = "handler", "method", "status", "code"  # vLLM's, and the exact status
        self._requests = Counter("http_requests", "HTTP requests.", labels, registry=self._registry)

    async def handle(self, http: OuterExchange) -> None:
        started, request_id = time.monotonic(), http.headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(16)
        added = {"X-Request-Id": request_id, **self._cors_headers(http)}
        seen = _Observed(http, self._settings.root_path, added)
        if seen.path == "/metrics":
            seen.suffix = generate_latest(self._registry)
        try:
            if "Access-Control-Allow-Methods" in added:  # a browser asks first, and sends no key
                await seen.respond(204, {}, b"")
            else:
                await self._gate.handle(seen)
            seen.status = seen.status or 200  # a stream that ran to its end
        finally:
            # Afterwards, since the framework ends a stream only when this returns.
            seconds = time.monotonic() - started
            asyncio.get_running_loop().call_soon(self._record, seen, request_id, seconds)

    def _cors_headers(self, http: Exchange) -> dict[str, str]:
        settings, origin = self._settings, http.headers.get("origin")
        if not settings.allowed_origins:
            return {}
        if "*" in settings.allowed_origins:
            origin = "*"
        headers = {"Vary": "Origin"}
        if origin is None or origin not in settings.allowed_origins:
            return headers
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
        if settings.allow_credentials:
            headers["Access-Control-Allow-Credentials"] = "true"
        if http.method == "OPTIONS" and "access-control-request-method" in http.headers:
            # Spelled out, since a browser's * covers neither Authorization nor a call with cookies.
            methods = _METHODS if "*" in settings.allowed_methods else settings.allowed_methods
            asked = http.headers.get("access-control-request-headers", "")
            if "*" not in settings.allowed_headers or not _HEADER_NAMES.fullmatch(asked):
                asked = ", ".join(settings.allowed_headers)
            headers["Access-Control-Allow-Methods"] = ", ".join(methods)
            headers["Access-Control-Allow-Headers"] = asked
            headers["Access-Control-Max-Age"] = "600"
        return headers

    def _record(self, http: "_Observed", request_id: str, seconds: float) -> None:
        """Only our own words are kept: a path that is no route might hold a prompt or a key."""
        route = http.path
        if route not in self._routes:
            route = next((f"{r}/*" for r in self._routes if route.startswith(f"{r}/")), "other")
        method = http.method if http.method in _METHODS else "other"
        status = http.status or _CLIENT_LEFT
        self._requests.labels(route, method, f"{status // 100}xx", status).inc()
        if self._settings.disable_access_log or (status == 200 and route in PROBES):
            return
        fields = {
            "client": http.client,
            "method": method,
            "route": route,
            "status": status,
            "duration_ms": round(seconds * 1000),
            "request_id": request_id,
        }
        logger.info("%s %s %s %d %d ms %s", *fields.values(), extra={"fields": fields})


class _Observed:
    """An `Exchange` that adds headers and notes the status. Tokens go straight to the inner one."""

    def __init__(self, http: OuterExchange, root_path: str, added: Mapping[str, str]) -> None:
        self.method, self.headers, self.client = http.method, http.headers, http.client
        self.path = http.path[len(root_path) if http.path.startswith(f"{root_path}/") else 0 :]
        self.query, self.read, self.write = http.query, http.read, http.write
        self.can_write_now, self.write_now = http.can_write_now, http.write_now
        self.status: int | None = None
        self.suffix = b""  # for the body of a 200
        self._http, self._added = http, added

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.status = status
        body += self.suffix if status == 200 else b""
        await self._http.respond(status, {**headers, **self._added}, body)

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        await self._http.start_stream({**headers, **self._added})

"""What each request passes through: the key, the limits, and watching for a client who leaves."""

import asyncio
import hmac
import ipaddress
import logging
import os
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from torchkiln.common.errors import KilnError
from torchkiln.serve.protocol import Refusal, error_response

MOST_BODY_BYTES, MOST_REQUESTS, MOST_WAIT_SECONDS = 32 << 20, 256, 60
HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")  # They need no key.
_log = logging.getLogger("torchkiln")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(address: str) -> bool:
    return is_loopback(re.sub(r"^\w+://|:\d+$", "", address).strip("[]"))


class Admission:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key, self._requests = app, api_key and os.fsencode(api_key), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in HEALTH_PATHS:
            return await self._app(scope, receive, send)
        has_started = False

        async def sending(message: Message) -> None:
            nonlocal has_started
            has_started = True
            # A client who stops reading may not keep a place for ever.
            async with asyncio.timeout(MOST_WAIT_SECONDS):
                await send(message)

        self._requests += 1
        try:
            self._admit(Headers(scope=scope))
            if (body := await _body_of(receive)) is not None:
                await self._run(scope, body, receive, sending)
        except Exception as error:
            if not isinstance(error, KilnError):
                # Its text could quote a prompt.
                _log.error("torchkiln: %s failed with %s.", scope["path"], type(error).__name__)
                error = Refusal(f"this is a bug in torchkiln: {type(error).__name__}.", 500)
            if not has_started:
                await error_response(error, scope["path"])(scope, receive, send)
        finally:
            self._requests -= 1

    def _admit(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if self._key:
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                token.encode("latin-1"), self._key
            ):
                message = "give the server's API key, as 'Authorization: Bearer KEY'."
                raise Refusal(message, 401, code="invalid_api_key")
        # Otherwise any web page that the user opens could call the server.
        elif not all(_names_loopback(headers.get(x, "localhost")) for x in ("host", "origin")):
            raise Refusal("without --api-key, the Host and the Origin must be localhost.", 403)
        if int(headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise _too_large()
        if headers.get("content-encoding", "identity") != "identity":
            raise Refusal("the body may not be compressed.")
        if self._requests > MOST_REQUESTS:
            message = f"the server already holds {MOST_REQUESTS} requests. Try again soon."
            raise Refusal(message, 429, code="rate_limit_exceeded")

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Cancels the handler as soon as the client hangs up."""
        messages = asyncio.Queue[Message]()
        messages.put_nowait({"type": "http.request", "body": body})
        handling = asyncio.ensure_future(self._app(scope, messages.get, send))
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: handling.cancel())
        try:
            await asyncio.wait([handling])
        finally:
            leaving.cancel()
        if not handling.cancelled():
            handling.result()


def _too_large() -> Refusal:
    return Refusal(f"the body is over {MOST_BODY_BYTES >> 20} MiB. Send less at a time.", 413)


async def _body_of(receive: Receive) -> bytes | None:
    """Returns None if the client has left."""
    body = bytearray()
    try:
        async with asyncio.timeout(MOST_WAIT_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                if len(body) > MOST_BODY_BYTES:
                    raise _too_large()
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise Refusal(f"the body took over {MOST_WAIT_SECONDS} seconds to arrive.", 408) from None
    return None

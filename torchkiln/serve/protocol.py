"""Reading a request's fields, and the errors of both protocols."""

from typing import Any, TypeVar

import msgspec
from starlette.responses import Response

from torchkiln.common.errors import KilnError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(KilnError):
    """Any other `KilnError` in a request is a 400 too."""

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class Fields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A field that is not declared cannot be honoured, so it is refused."""


_F = TypeVar("_F", bound=Fields)


def converted(fields: Any, kind: type[_F], *, strict: bool = True) -> _F:
    """In both protocols, a null is a field left out."""
    if isinstance(fields, dict):
        fields = {name: value for name, value in fields.items() if value is not None}
    try:
        return msgspec.convert(fields, kind, strict=strict)
    except msgspec.ValidationError as error:
        reason = str(error).replace("Object contains unknown field", "this server does not support")
        raise Refusal(f"{reason}.") from None


def parsed(body: bytes, kind: type[_F]) -> _F:
    try:
        return converted(msgspec.json.decode(body), kind)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON: {error}.") from None


def as_json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_body(error: KilnError) -> dict[str, Any]:
    refusal = error if isinstance(error, Refusal) else Refusal(str(error))
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    message = str(error).encode(errors="replace").decode()
    return {
        "error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}
    }


def error_response(error: KilnError, path: str) -> Response:
    body, status = error_body(error), getattr(error, "status", 400)
    response = as_json(
        {"error": body["error"]["message"]} if path.startswith("/v2") else body, status
    )
    response.headers.update(
        {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})
    )
    return response

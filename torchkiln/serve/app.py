"""The routes, and running them on uvicorn."""

import contextlib
import socket
from collections.abc import Mapping
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from torchkiln.common.errors import KilnError
from torchkiln.runtime.module import Module
from torchkiln.serve import completions, embeddings, inference, transcriptions
from torchkiln.serve.admission import HEALTH_PATHS, Admission
from torchkiln.serve.models import Model, model_named
from torchkiln.serve.protocol import Refusal, as_json, error_response


def _described(model: Model) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "torchkiln"}


async def _models(request: Request) -> Response:
    return as_json(
        {"object": "list", "data": [*map(_described, request.app.state.models.values())]}
    )


async def _model(request: Request) -> Response:
    return as_json(_described(model_named(request, request.path_params["name"])))


async def _health(_request: Request) -> Response:
    return as_json({"status": "ok", "live": True, "ready": True})


async def _refuse(request: Request, error: Any) -> Response:
    return error_response(Refusal(error.detail, error.status_code), request.scope["path"])


def app_for(modules: Mapping[str, Module], api_key: str | None) -> Starlette:
    routes = [
        *(Route(x, _health) for x in HEALTH_PATHS),
        Route("/v1/models", _models),
        Route("/v1/models/{name}", _model),
        Route("/v1/chat/completions", completions.chat, methods=["POST"]),
        Route("/v1/completions", completions.text, methods=["POST"]),
        Route("/v1/embeddings", embeddings.embed, methods=["POST"]),
        Route("/v1/audio/transcriptions", transcriptions.transcribe, methods=["POST"]),
        Route("/v2", inference.server_metadata),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(model, inference.model_metadata),
            Route(f"{model}/ready", inference.model_ready),
            Route(f"{model}/infer", inference.infer, methods=["POST"]),
        ]
    middleware = [Middleware(Admission, api_key)]
    app = Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _refuse}
    )
    app.state.models = {name: Model(name, module) for name, module in modules.items()}
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise KilnError(f"cannot listen on {host}:{port}: {reason}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def run(app: Starlette, listener: socket.socket) -> None:
    """Serves until a signal comes, and then finishes the requests that are running."""
    # An access log would hold query strings, where a careless client may put a prompt.
    config = uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", ws="none")
    with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again at the end.
        uvicorn.Server(config).run([listener])

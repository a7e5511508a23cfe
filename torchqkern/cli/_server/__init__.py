"""transformers' OpenAI-compatible server, on one model that is loaded already."""

import argparse
import ipaddress
import socket
from typing import Any

import uvicorn
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import ModelNotServedError

from torchqkern.cli._console import mebibytes, note, reason
from torchqkern.cli._server.engine import Engine
from torchqkern.cli._server.handlers import Chat, Completions, Responses, most_characters

_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health"}
_BYTES_PER_CHARACTER = 12  # at most, in JSON: two escapes
_SECONDS_TO_FINISH = 5  # for the requests in progress, once the server is told to stop


class _OneModel(ModelManager):
    """It has no loader, so no request can make it load another."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.engines = engine, {engine.model_id: engine}

    def get_engine(self, model: str | None) -> Engine:
        if model not in (None, self.engine.model_id):
            raise ModelNotServedError(
                f"this server has only the model {self.engine.model_id!r}, got {model!r:.200}"
            )
        return self.engine

    def list_models(self, cache_dir: str | None = None) -> list[dict[str, Any]]:
        return [{"id": self.engine.model_id, "object": "model", "created": 0, "owned_by": "local"}]


def _app(engine: Engine) -> Any:
    models = _OneModel(engine)
    handlers: list[Any] = [
        kind(models, engine.generation_state) for kind in (Chat, Completions, Responses)
    ]
    handlers += [None, None]  # for speech and for decisions, whose routes go
    app: Any = build_server(models, *handlers)
    app.router.routes = [route for route in app.router.routes if route.path in _ROUTES]
    # Innermost, since transformers' middleware reads in a task that would swallow the refusal.
    most = _BYTES_PER_CHARACTER * most_characters(engine.longest)
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, most))
    return app


def _announce(engine: Engine, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    if not ipaddress.ip_address(host.partition("%")[0]).is_loopback:
        note(f"warning: there is no password, so whoever reaches {host} can use the model")
    url, cache = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", engine.cache
    formats = "/".join(engine.manager.settings.formats(engine.manager.model.dtype))
    note(
        f"serving {engine.model_id} at {url}; KV cache: {formats}, {mebibytes(cache.nbytes)}; "
        f"a request may have {engine.longest:,} tokens"
    )


def serve(
    name: str, model: Any, tokenizer: Any, args: argparse.Namespace, listener: socket.socket
) -> None:
    """Until a signal stops it."""
    engine = Engine(name, model, tokenizer, args)

    async def stop_if_dead() -> None:
        server.should_exit |= engine.is_dead

    server: uvicorn.Server = uvicorn.Server(
        uvicorn.Config(
            _app(engine),
            log_level="info" if args.verbose else "error",
            callback_notify=stop_if_dead,
            timeout_notify=1,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
    )
    engine.manager.start()
    try:
        _announce(engine, listener)
        server.run([listener])
    finally:
        engine.manager.stop(hard_stop=True)
    if (error := engine.manager.background_thread_status.fatal_error) is not None:
        raise ValueError(f"the model failed, and so the server stopped: {reason(error)}") from error

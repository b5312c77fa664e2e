"""The application on uvicorn."""

import logging
import socket

import uvicorn

from service.api.app import create_app
from service.settings import Settings

_DRAIN_SECONDS = 10


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self._app = create_app(settings)
        super().__init__(uvicorn.Config(self._app, timeout_graceful_shutdown=_DRAIN_SECONDS))
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)  # Requests are still logged.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for open requests, and those wait for their jobs.
        await self._app.state.runner.stop()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

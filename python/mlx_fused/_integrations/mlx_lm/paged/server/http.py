"""mlx-lm's HTTP handler, with the cache's statistics and a status for each of our errors."""

import json
import sys
from http.server import ThreadingHTTPServer
from typing import Any

from mlx_lm import server

from .requests import RequestError


class Server(ThreadingHTTPServer):
    # With the usual 5, some of the clients that connect at once are reset.
    request_queue_size = 128


class Handler(server.APIHandler):  # type: ignore[misc]
    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/v1/cache/stats":
            self._answer(200, self.response_generator.stats())
        else:
            super().do_GET()

    def do_POST(self) -> None:
        try:
            super().do_POST()
        except RequestError as error:
            self._answer(error.status, {"error": str(error)})

    def validate_model_parameters(self) -> None:
        """mlx-lm hangs up on a TypeError, and 0.31 on a ValueError too."""
        try:
            super().validate_model_parameters()
        except TypeError as error:
            raise RequestError(400, f"An option has the wrong type: {error}") from None
        except ValueError as error:
            raise RequestError(400, str(error)) from None

    def handle_completion(self, *arguments: Any) -> None:
        try:
            super().handle_completion(*arguments)
        except RequestError as error:
            if self.stream:
                event = json.dumps({"error": {"message": str(error), "code": error.status}})
                self.wfile.write(f"data: {event}\n\n".encode())
            else:
                self._headers_buffer: list[bytes] = []  # They say 200, but have not been sent.
                self._answer(error.status, {"error": str(error)})

    def _set_completion_headers(self, status_code: int = 200) -> None:
        """mlx-lm answers 404 to whatever a request raises before it is accepted."""
        error = sys.exc_info()[1]
        is_ours = status_code == 404 and isinstance(error, RequestError)
        super()._set_completion_headers(getattr(error, "status", 0) if is_ours else status_code)

    def _answer(self, status: int, body: object) -> None:
        text = json.dumps(body).encode()
        self._set_completion_headers(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

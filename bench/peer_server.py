"""The least HTTP that puts a peer's Python function behind `/v1/systemone`."""

import json
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any


def serve(answer: Callable[[Any], dict[str, Any]], port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.reply({"status": "ready"})

        def do_POST(self) -> None:
            self.reply(answer(json.loads(self.rfile.read(int(self.headers["content-length"])))))

        def reply(self, body: dict[str, Any]) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()

"""A JSON server on loopback that answers as a test tells it to."""

import json
import threading
from collections.abc import Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    """A whole HTTP response, from its status line on, sent piece by piece."""

    pieces: Iterable[bytes]


def with_slots(count, status, answer):
    """Gives `answer` to `count` requests at once. Others get `status`, or queue if that is None."""
    slots = threading.Semaphore(count)

    def limited(path, body):
        if not slots.acquire(blocking=status is None):
            return status
        try:
            return answer(path, body)
        finally:
            slots.release()

    return limited


@contextmanager
def serve(answer, port=0):
    """`answer(path, body)` gives the JSON to send, an HTTP status, or a `Raw`. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            result = answer(self.path, json.loads(body) if body.startswith(b"{") else body)
            if isinstance(result, Raw):
                self.wfile.writelines(result.pieces)
                return
            self.send_response(result if isinstance(result, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(result).encode())

        def log_message(self, *args):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *args):
            """A client that timed out has hung up."""

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

"""Serving a chat page to this machine."""

import functools
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from jax2tf.errors import InputError


class _Handler(SimpleHTTPRequestHandler):
    # Windows' registry may give these as plain text.
    extensions_map = {".js": "text/javascript", ".css": "text/css"}

    def end_headers(self) -> None:
        # A page needs these to share memory between threads.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        # Another model's page may have had this address.
        self.send_header("Cache-Control", "no-cache")
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class PageServer(ThreadingHTTPServer):
    """Takes a port on loopback at once, any free one for 0. The folder may be written later."""

    def __init__(self, folder: Path, port: int = 0) -> None:
        handler = functools.partial(_Handler, directory=folder.resolve())
        try:
            super().__init__(("127.0.0.1", port), handler)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"cannot serve on port {port} ({error}); choose another, or 0 for any free one"
            ) from None
        self.url = f"http://127.0.0.1:{self.server_port}/"

    def handle_error(self, *_: object) -> None:
        """Stays quiet when a browser breaks off a download."""

"""A model hub on loopback, with as much of the API as listing and downloading files needs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)/tree/.*")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


@contextmanager
def hub(repositories):
    """Serves `{"owner/repo": {"file name": bytes}}`, and yields the value for HF_ENDPOINT."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories = repositories
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        body = self._body(unquote(urlsplit(self.path).path), self.server.repositories)
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "RepoNotFound")
            body = b""
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def _body(self, path, repositories):
        if (listing := _LISTING.fullmatch(path)) and listing[1] in repositories:
            names = repositories[listing[1]]
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return json.dumps(entries).encode()
        if file := _FILE.fullmatch(path):
            return repositories.get(file[1], {}).get(file[2])
        return None

    def log_message(self, *arguments):
        pass

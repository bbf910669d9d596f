"""A Hugging Face hub on loopback, with one repository. Each of its revisions is a folder."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "acme/base"


def _commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.serves_ranges = True
        self.downloads = []  # the name of each file that was sent whole
        self.ranges = 0
        self.denial = None  # a status, an X-Error-Code, and the start of the paths that get them
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def find(self, revision):
        """The commit, and the files by name."""
        for name, folder in self.revisions.items():
            if revision in (name, _commit(name)):
                return _commit(name), {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        return None, {}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if self.server.denial and path.startswith(self.server.denial[2]):
            status, code, _ = self.server.denial
            self._send(status, headers={"X-Error-Code": code})
        elif match := re.fullmatch(rf"/{REPOSITORY}/resolve/([^/]+)/(.+)", path):
            self._file(unquote(match[1]), unquote(match[2]))
        elif match := re.fullmatch(rf"/api/models/{REPOSITORY}(?:/(revision|tree)/([^/]+))?", path):
            self._listing(match[1], unquote(match[2] or "main"))
        else:
            self._send(404)

    do_HEAD = do_GET

    def _listing(self, kind, revision):
        commit, files = self.server.find(revision)
        if not commit:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        listing = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": path.stat().st_size, "oid": _etag(path.read_bytes())}
                for name, path in files.items()
            ]
        return self._send(200, json.dumps(listing).encode())

    def _file(self, revision, name):
        commit, files = self.server.find(revision)
        if name not in files:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        data = files[name].read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted and self.server.serves_ranges:
            self.server.ranges += 1
            return self._send(206, data[int(wanted[1]) : int(wanted[2]) + 1])
        if self.command == "GET" and not wanted:
            self.server.downloads.append(name)
        return self._send(200, data, {"X-Repo-Commit": commit, "ETag": f'"{_etag(data)}"'})

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()

"""Just enough of the Hugging Face Hub, on loopback, for its real client."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class FakeHub(ThreadingHTTPServer):
    """Serves `folder` as the models `org/tiny` and `org/gated`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.downloads = []  # files that were asked for whole
        self.peeks = []  # the name and the length of each range that was sent
        self.knows_ranges = True
        self.commit = COMMIT  # of the branch `main`
        self.refusal = None  # the status and the error code of every reply
        self.stumbles = False  # whether each request fails the first time, in turns in two ways
        self.stumbled = set()
        self.token = None  # that every request must bring
        self.authorizations = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        pattern = r"(/api/models)?/(org/\w+)/(revision|resolve|tree)/([^/?]+)/?([^?]*)"
        match = re.match(pattern, self.path)
        api, model, route, revision, name = match.groups() if match else [None] * 5
        if hub.stumbles and (request := (self.command, self.path)) not in hub.stumbled:
            hub.stumbled.add(request)
            if self.command == "GET":  # the client itself repeats a HEAD, after a long pause
                return self.reply(503, {}) if len(hub.stumbled) % 3 else None
        if "org/" in self.path:  # the client also has questions of its own
            hub.authorizations.append(self.headers["Authorization"])
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if hub.refusal:
            return self.reply(hub.refusal[0], {"X-Error-Code": hub.refusal[1], "Retry-After": 0})
        if model not in ("org/tiny", "org/gated"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", COMMIT, hub.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit = hub.commit if revision == "main" else revision
        if api:
            paths = (path for path in hub.folder.rglob("*") if path.is_file())
            names = [str(path.relative_to(hub.folder)) for path in paths]
            info = {"id": model, "sha": commit, "siblings": [{"rfilename": x} for x in names]}
            tree = [{"type": "file", "path": x, "size": 0, "oid": "0" * 40} for x in names]
            return self.reply(200, {}, json.dumps(tree if route == "tree" else info).encode())
        if model == "org/gated":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        content = (hub.folder / name).read_bytes()
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply_in_part(name, content, int(wanted[1]), int(wanted[2]) + 1)
        if self.command == "GET":
            hub.downloads.append(name)
        etag = hashlib.sha1(content).hexdigest()
        return self.reply(200, {"ETag": f'"{etag}"', "X-Repo-Commit": commit}, content)

    do_HEAD = do_GET

    def reply_in_part(self, name, content, start, end):
        hub = self.server
        if not self.path.endswith("?stored"):  # large files are in another place
            return self.reply(302, {"Location": f"{self.path}?stored"})
        if not hub.knows_ranges:
            with suppress(ConnectionError):
                self.reply(200, {}, content)
            return None
        if not (part := content[start:end]):
            return self.reply(416, {"Content-Range": f"bytes */{len(content)}"})
        hub.peeks.append((name, len(part)))
        sent = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.reply(206, {"Content-Range": sent}, part)

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass

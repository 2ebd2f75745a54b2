"""HTTP servers on loopback. Run as a program, this is a mock of GCS for Arrow's own client."""

import json
import re
import sys
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    """Passes each request to `respond(path, query, body)`, which returns the status, the body and the headers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk_size := int(self.rfile.readline(), 16):
            body += self.rfile.read(chunk_size + 2)[:-2]
        self.rfile.readline()
        return body

    def handle_request(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        status, content, headers = self.respond(url.path, query, self.read_body())
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError):  # a client may close without reading the response
            super().handle()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def log_message(self, *arguments):
        pass


@contextmanager
def serve(handler_class, **state):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler_class)
    vars(server).update(state, endpoint=f"127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class GcsHandler(Handler):
    """The part of the JSON API that Arrow uses, for one bucket. As on GCS, a directory exists only as a prefix.

    Downloading an object whose name ends in `unavailable` gives 503.
    """

    def respond(self, path, query, body):
        with self.server.lock:
            status, content, *headers = self.dispatch(path, query, body)
        return status, content if isinstance(content, bytes) else json.dumps(content).encode(), dict(*headers)

    def dispatch(self, path, query, body):
        objects = self.server.objects
        if path.startswith("/upload/"):
            name = query.get("name") or json.loads(body)["name"]
            return 200, {}, {"Location": f"http://{self.server.endpoint}/session/{quote(name, safe='')}"}
        if path.startswith("/session/"):  # the tests' files fit in one request
            return 200, self.store(unquote(path.removeprefix("/session/")), body)
        if path.endswith("/b/bucket/o"):
            return 200, self.list_objects(query["prefix"], query.get("delimiter"))
        name, *destination = map(unquote, path.partition("/b/bucket/o/")[2].split("/rewriteTo/b/bucket/o/"))
        if name not in objects:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        content, metadata = objects[name]
        if destination:
            return 200, {"done": True, "resource": self.store(destination[0], content)}
        if self.command == "DELETE":
            del objects[name]
            return 204, b""
        if query.get("alt") == "media":
            if name.endswith("unavailable"):
                return 503, {"error": {"code": 503, "message": "Service Unavailable"}}
            start, end = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-")).groups()
            return 200, content[int(start) : int(end) + 1 if end else None]
        return 200, metadata

    def store(self, name, content):
        now = datetime.now(UTC).isoformat()
        metadata = {"bucket": "bucket", "name": name, "size": len(content), "updated": now, "generation": 1}
        self.server.objects[name] = content, metadata
        return metadata

    def list_objects(self, prefix, delimiter):
        items, prefixes = [], set()
        for name, (_, metadata) in sorted(self.server.objects.items()):
            if name.startswith(prefix):
                child, separator, _ = name.removeprefix(prefix).partition("/")
                if delimiter and separator:
                    prefixes.add(f"{prefix}{child}/")
                else:
                    items.append(metadata)
        return {"items": items, "prefixes": sorted(prefixes)}


if __name__ == "__main__":
    with serve(GcsHandler, objects={}, lock=threading.Lock()) as gcs_server:
        print(gcs_server.endpoint, flush=True)
        sys.stdin.read()

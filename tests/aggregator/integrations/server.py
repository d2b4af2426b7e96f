"""A model server on loopback. A request's `model` says how it is to behave; any other gets three tokens."""

import json
import socket
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import brotli

from tests.aggregator.streams.events import messages_stream, responses_stream
from tests.support import frame

A = frame(content=" a")
USAGE = {"prompt_tokens": 777, "completion_tokens": 3, "total_tokens": 780}
CHAT = [frame(role="assistant"), A, A, A, frame("stop", USAGE) + b"data: [DONE]\n\n"]
WHOLE = {"choices": [{"index": 0, "message": {"content": " a a a"}, "finish_reason": "stop"}], "usage": USAGE}
STREAMS = {"responses": responses_stream(" a", " a", " a"), "messages": messages_stream(" a", " a", " a")}


def compress(name, pieces):
    """Return pieces that can each be read as soon as they arrive."""
    if name == "br":
        state = brotli.Compressor()
        packed = [state.process(piece) + state.flush() for piece in pieces]
        return [*packed[:-1], packed[-1] + state.finish()]
    state = zlib.compressobj(wbits={"gzip": 31, "deflate": 15, "raw": -15}[name])
    packed = [state.compress(piece) + state.flush(zlib.Z_SYNC_FLUSH) for piece in pieces]
    return [*packed[:-1], packed[-1] + state.flush()]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # clients hang up on purpose
            super().handle()

    def do_GET(self):
        self.whole(200, {"data": []})

    def do_POST(self):
        body = json.loads(self.body())
        how, path = body.get("model"), self.path.partition("?")[0]
        self.server.bodies.append(body)
        if self.server.reply:
            self.scripted(self.server.reply)
        elif how == "lost":
            self.whole(404, {})
        elif path.startswith("/moved"):
            self.whole(307, {}, Location=path.removeprefix("/moved"))
        elif how == "busy" or (how == "busy once" and len(self.server.bodies) == 1):
            self.whole(503, {"error": {"message": "busy"}}, **{"retry-after-ms": "1"})
        elif how == "hang up":
            self.close_connection = True
        elif how == "silent":
            self.server.over.wait()
        elif not body.get("stream"):
            self.whole(200, WHOLE)
        else:
            self.stream(how, STREAMS.get(path.rpartition("/")[2], CHAT))

    def body(self):
        if self.headers["Content-Length"]:
            return self.rfile.read(int(self.headers["Content-Length"]))
        pieces = []
        while piece := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            pieces.append(piece)
        return b"".join(pieces)

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def whole(self, status, value, **headers):
        data = json.dumps(value).encode()
        self.head(status, {"Content-Type": "application/json", "Content-Length": len(data), **headers})
        self.wfile.write(data)

    def scripted(self, reply):
        """Send one JSON value, or a list of pieces. That stream never ends, so its caller must hang up."""
        if isinstance(reply, dict):
            return self.whole(200, reply)
        self.head(200, {"Transfer-Encoding": "chunked"})
        for piece in reply:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.close_connection = True
        self.server.over.wait()

    def stream(self, how, pieces):
        headers = {"Content-Type": "text/event-stream"}
        headers |= {"Connection": "close"} if how == "unchunked" else {"Transfer-Encoding": "chunked"}
        if how in ("gzip", "deflate", "raw", "br"):
            pieces, headers["Content-Encoding"] = compress(how, pieces), "deflate" if how == "raw" else how
        pieces = {"stop": pieces[:3], "empty": [], "no done": [*pieces[:-1], frame("stop")]}.get(how, pieces)
        if how == "burst":  # the three tokens in three HTTP chunks, and one write
            pieces = [pieces[0], b"%b\r\n%x\r\n%b\r\n%x\r\n%b" % (A, len(A), A, len(A), A), pieces[-1]]
        self.head(200, headers)
        for number, piece in enumerate(pieces):
            if number == 3 and how in ("drop", "stall"):
                self.close_connection = True
                self.server.over.wait(None if how == "stall" else 0)
                return
            size = len(A if (how, number) == ("burst", 1) else piece)
            self.wfile.write(piece if how == "unchunked" else b"%x\r\n%b\r\n" % (size, piece))
            self.server.sent()
        if how == "no done":
            self.server.over.wait()
        if how != "unchunked":
            self.wfile.write(b"0\r\n\r\n")


@contextmanager
def serve():
    """`sent` runs after each piece of a stream, so that a test can hold back the next."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.over = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.bodies, server.sent, server.reply = [], lambda: None, None
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]

"""A stand-in LLM server that answers four requests at a time."""

import argparse
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8080)
parser.add_argument("--token-ms", type=float, default=10)
options = parser.parse_args()
slots = threading.Semaphore(4)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with slots:
            for _ in range(16):
                time.sleep(options.token_ms / 1000)
                self.event(delta={"content": " word"})
        self.event(delta={}, finish_reason="stop")

    def event(self, **choice):
        chunk = {"object": "chat.completion.chunk", "choices": [choice]}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
print("listening on port", options.port, flush=True)
server.serve_forever()

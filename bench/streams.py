"""A server and its clients in one process: `python -m bench.streams SERVER_SOCKET PORT STREAMS`.

Each stream sends 50 frames a second, stamped as they are written. The clients connect to PORT, which is the server's
own or a proxy's, and the delays of the frames are printed. With no streams, it times first bytes, one at a time.
"""

import asyncio
import gc
import json
import socket
import sys
from array import array
from time import monotonic_ns

import numpy as np
import uvloop

SECONDS, FRAMES, GAP_MS = 4, 200, 20
BODY = json.dumps({"messages": [{"role": "user", "content": "word " * 1000}], "stream": True}).encode()
POST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_FRAME = (
    b'data: {"id":"chatcmpl-%b","object":"chat.completion.chunk","created":%%19d,"model":"m","choices":[{"index":0,'
    b'"delta":{"content":" a"},"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n' % (b"0" * 32)
)
FRAME = b"%x\r\n%b\r\n" % (len(_FRAME % 0), _FRAME)
END = b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"
STAMP = b'"created":'


class Server(asyncio.Protocol):
    slots = tuple([] for _ in range(GAP_MS))
    made = 0

    def connection_made(self, transport):
        self.write, self.left, self.first = transport.write, 0, True
        self.number, Server.made = Server.made, Server.made + 1
        self.slots[self.number % GAP_MS].append(self)

    def data_received(self, data):
        if data.endswith(b"true}"):
            if self.streaming:  # the first replies differ in length, so that the ends are spread out
                self.left, self.first = 1 + self.number * 37 % FRAMES if self.first else FRAMES, False
            self.write(HEAD if self.streaming else HEAD + FRAME % monotonic_ns() + END)

    def tick(self):
        if self.left:
            self.left -= 1
            self.write(FRAME % monotonic_ns() + (b"" if self.left else END))


class Client(asyncio.Protocol):
    delays, firsts = array("q"), array("q")

    def connection_made(self, transport):
        self.write = transport.write
        self.ask()

    def ask(self):
        self.asked = monotonic_ns()
        self.write(POST)

    def data_received(self, data):
        now, at = monotonic_ns(), 0
        while (at := data.find(STAMP, at) + len(STAMP)) >= len(STAMP):
            self.delays.append(now - int(data[at : at + 19]))
        if data.endswith(END):
            self.firsts.append(now - self.asked)
            self.ask() if Server.streaming else asyncio.get_running_loop().call_later(0.005, self.ask)


async def tick():
    start, done = monotonic_ns(), 0
    while True:
        await asyncio.sleep(0.001 if done > (monotonic_ns() - start) // 1_000_000 else 0)
        if done <= (monotonic_ns() - start) // 1_000_000:
            for server in Server.slots[done % GAP_MS]:
                server.tick()
            done += 1


async def main(listener, port, streams):
    loop, Server.streaming = asyncio.get_running_loop(), bool(streams)
    await loop.create_server(Server, sock=socket.socket(fileno=listener), backlog=4096)
    for _ in range(streams or 1):
        await loop.create_connection(Client, "127.0.0.1", port)
    gc.disable()
    ticking = streams and asyncio.create_task(tick())
    await asyncio.sleep(1)
    del Client.delays[:], Client.firsts[:]
    await asyncio.sleep(SECONDS)
    p50, p99 = np.percentile(Client.delays if ticking else Client.firsts, [50, 99]) / 1e6
    print(json.dumps({"p50_ms": p50, "p99_ms": p99, "frames_per_s": len(Client.delays) / SECONDS}))


if __name__ == "__main__":
    uvloop.run(main(*map(int, sys.argv[1:])))

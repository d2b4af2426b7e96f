"""`tokenlane proxy`: record any runner by standing between it and the server.

    runner ──▶ client.py ──▶ upstream.py ──▶ server         in each worker process (worker.py)
                                 └─▶ journal ──▶ the command's own process, which counts and shows the live view

httptools parses requests and the bodies of replies. A reply's body is passed on as it was read, framing and all; the
parser only watches it.
"""

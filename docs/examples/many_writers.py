"""Four forked processes record into one run directory, while two `tokenlane drain --follow` processes count it.

python docs/examples/many_writers.py RUN [TOKENIZER]
"""

import json
import logging
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from multiprocessing_logging import install_mp_handler

from tokenlane import Aggregator

WRITERS = 4
log = logging.getLogger("runner")


def write(agg: Aggregator, records: list[dict]) -> None:
    """Replay a capture. A real runner sends the requests here."""
    for record in records:
        request = agg.request(record["request"], id=record["id"], t_ns=record["start_ns"])
        for chunk in record["chunks"]:
            request.feed(chunk["sse"], t_ns=chunk["t_ns"])
        request.finish(status=record["status"], t_ns=record["end_ns"])
    agg.close()
    log.info("recorded %d requests", len(records))


def write_all(run: str, tokenizer: str, records: list[dict]) -> None:
    # The parent is a writer too. While it is open, the drains wait for children that have yet to start.
    with Aggregator(tokenizer, run, live="off", drain_on_exit=False) as agg:
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=write, args=(agg, records[n::WRITERS])) for n in range(1, WRITERS)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        write(agg, records[::WRITERS])


def main(run: str, tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    logging.basicConfig(stream=sys.stdout, format="%(processName)s: %(message)s")
    log.setLevel(logging.INFO)
    install_mp_handler()  # the children's log records now reach this process's handlers

    records = [json.loads(line) for line in Path(__file__).with_name("requests.jsonl").read_bytes().splitlines()]
    cpus = sorted(os.sched_getaffinity(0))
    follow = [sys.executable, "-m", "tokenlane", "drain", run, "--follow", "--json", "--cpus"]
    drains = [subprocess.Popen([*follow, str(cpu)], stdout=subprocess.PIPE) for cpu in (cpus[0], cpus[-1])]
    try:
        write_all(run, tokenizer, records)
        for drain in drains:
            report = json.loads(drain.communicate()[0])
            print(f"a drain reports {report['metrics']['osl']['total']} output tokens")
    finally:
        for drain in drains:
            drain.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])

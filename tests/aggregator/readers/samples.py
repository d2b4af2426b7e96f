"""Small files of each format. Request n starts at n seconds, and has five chunks of " a" from 100 to 140 ms."""

import base64
import json
import pickle
import sqlite3
from contextlib import closing

from tests.support import MS, chat, frame, record
from tokenlane import open_run

EPOCH_S = 1_800_000_000
OFFSETS_MS = (100, 110, 120, 130, 140)
USAGE = {"completion_tokens": 6, "prompt_tokens": 30}
END_MS = 150


def event(kind, ms, id="", data=None, **more):
    return {"event_type": kind, "timestamp_ns": ms * MS, "sample_uuid": id, "turn": None, "data": data, **more}


def mlperf_request(id, start, output=(" a", " a a a a"), reasoning=None, calls=None, every_chunk=True):
    return [
        event("sample.issued", start, id, ["PromptData", None, None, chat()["messages"]]),
        event("sample.recv_first", start + OFFSETS_MS[0], id),
        *(event("sample.recv_non_first", start + ms, id) for ms in OFFSETS_MS[1:] if every_chunk),
        event(
            "sample.complete", start + END_MS, id, ["TextModelOutput", output, reasoning, calls], finish_reason="stop"
        ),
    ]


def session(events, before=()):
    opening = [event("session.started", 0), *before, event("session.start_performance_tracking", 0)]
    return [*opening, *events, event("session.stop_performance_tracking", 9000), event("session.ended", 9000)]


def _metadata(n, **more):
    start = (EPOCH_S + n) * 1000 * MS
    times = {"request_start_ns": start, "request_end_ns": start + END_MS * MS}
    return {"x_request_id": f"r{n}", "benchmark_phase": "profiling", **times, **more}


def aiperf_raw(n, **metadata):
    frames = [*((ms, frame(content=" a")) for ms in OFFSETS_MS), (END_MS, frame("stop", USAGE))]
    responses = [
        {"perf_ns": 7 + ms * MS, "packets": [{"name": "data", "value": data.decode()[6:].strip()}]}
        for ms, data in frames
    ]
    return {
        "metadata": _metadata(n, **metadata),
        "start_perf_ns": 7,
        "request_headers": {"Authorization": "Bearer hunter2"},
        "status": 200,
        "responses": responses,
        "payload": chat(),
    }


def aiperf(n, **metadata):
    metrics = {
        "time_to_first_token": {"value": 0.1, "unit": "sec"},
        "inter_chunk_latency": {"value": [10.0] * 4, "unit": "ms"},
        "request_latency": {"value": 140.0, "unit": "ms"},
        "input_sequence_length": {"value": 1, "unit": "tokens"},
        "output_sequence_length": {"value": 5, "unit": "tokens"},
    }
    return {"metadata": _metadata(n, **metadata), "metrics": metrics}


def guidellm_request(n, **more):
    offsets = {"request_start": 0, "first_token_iteration": 0.1, "last_token_iteration": 0.14, "request_end": 0.15}
    return {
        "request_id": f"r{n}",
        "request_args": json.dumps({"headers": {"Authorization": "Bearer hunter2"}, "body": chat()}),
        "output": " a" * 5,
        "info": {"timings": {name: EPOCH_S + n + s for name, s in offsets.items()} | {"token_iterations": 5}},
        "input_metrics": {"total_tokens": 30},
        "output_metrics": {"total_tokens": 6},
        **more,
    }


def benchmark(successful, window=(0, 99), rate=2.0, **others):
    return {
        "config": {"strategy": {"type_": "constant", "rate": rate}},
        "requests": {"successful": successful, "incomplete": [], "errored": [], "total": None, **others},
        "start_time": EPOCH_S + window[0],
        "end_time": EPOCH_S + window[1],
    }


def guidellm(*benchmarks):
    return {"metadata": {"version": 2}, "benchmarks": benchmarks}


def inference_perf(n, before=b""):
    content = frame(content=" a").decode()
    reply = {
        "output_tokens": 5,
        "server_usage": USAGE,
        "response_chunks": [content[6:].strip()] * 5,
        "chunk_times": [n + ms / 1000 for ms in OFFSETS_MS],
    }
    return {
        "start_time": float(n),
        "end_time": n + END_MS / 1000,
        "request": json.dumps(chat()),
        "response": (frame(role="assistant") + before).decode() + content * 5 + frame("stop", USAGE).decode(),
        "info": {"request_metrics": {"text": {"input_tokens": 30}, "image": None}, "response_metrics": reply},
        "error": None,
    }


def _arrays(count, **times):
    one = {"input_lens": 30, "output_lens": 6, "ttfts": 0.1, "itls": [0.01] * 4}
    arrays = {name: [value] * count for name, value in one.items()} | times
    return arrays | {"generated_texts": [" a" * 5] * count, "errors": [""] * count}


def vllm(count=3, **more):
    about = {"model_id": "m", "request_rate": "inf", "max_concurrency": None, "duration": 2.5, "completed": count}
    return about | _arrays(count, latencies=[0.14] * count, start_times=[float(n) for n in range(count)]) | more


def sglang(count=3, **more):
    about = {"request_rate": float("inf"), "server_info": {"seed": 1 << 80}, "duration": 2.5, "completed": count}
    return about | {"total_output_tokens_retokenized": 5 * count} | _arrays(count) | more


def genai_bench(count=3, unit="s", **more):
    each = 1000 if unit == "ms" else 1
    request = {"ttft": 0.1 * each, "e2e_latency": 0.14 * each, "num_input_tokens": 30, "num_output_tokens": 5}
    request |= {"input_throughput": 300.0, "error_code": None}
    about = {"scenario": "D(30,5)", "num_concurrency": 2, "run_duration": 2.5, "num_requests": count}
    about["stats"] = {"ttft": {"mean": 0.1 * each}, "tpot": {"mean": 0.01 * each}}
    return {"aggregated_metrics": about, "individual_request_metrics": [request] * count, "_time_unit": unit} | more


def pickled(value):
    return base64.b64encode(pickle.dumps(value)).decode()


def evalscope_row(n, **more):
    frames = [frame(role="assistant"), *[frame(content=" a")] * 5, frame("stop")]
    return {
        "request": json.dumps(chat(stream=True, stream_options={"include_usage": True})),
        "start_time": 50.0 + n,
        "inter_token_latencies": json.dumps([0.01] * 4),
        "success": 1,
        "response_messages": pickled([json.loads(data[6:]) for data in frames]),
        "completed_time": 50 + n + END_MS / 1000,
        "first_chunk_latency": 0.1,
        "is_stream": 1,
        **USAGE,
        **more,
    }


def evalscope(path, rows):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"create table result({', '.join(rows[0])})")
        database.executemany(f"insert into result values ({', '.join(f':{name}' for name in rows[0])})", rows)
    return path


# The entries of a file with three requests.
SAMPLES = {
    "records": [record(f"r{n}", n * 1000, usage=USAGE) for n in range(3)],
    "mlperf": session([each for n in range(3) for each in mlperf_request(f"r{n}", n * 1000)]),
    "aiperf-raw": [aiperf_raw(n) for n in range(3)],
    "aiperf": [aiperf(n) for n in range(3)],
    "guidellm": [guidellm(benchmark([guidellm_request(n) for n in range(3)]))],
    "inference-perf": [inference_perf(n) for n in range(3)],
    "vllm": [vllm()],
    "sglang": [sglang()],
    "genai-bench": [genai_bench()],
}


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()


def load(folder, content, tokenizer=None, **options):
    """Open a file of these entries or bytes. Its name says nothing of its format."""
    (folder / "input").write_bytes(content if isinstance(content, bytes) else lines(content))
    return open_run(folder / "input", tokenizer=tokenizer, **{"shards": 0} | options)


def rows(run, columns):
    return [tuple(row.values()) for row in run.query(f"select {columns} from requests order by seq")]

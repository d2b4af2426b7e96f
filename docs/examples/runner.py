"""A small load test of an OpenAI-compatible server."""

import argparse
import asyncio

import aiohttp

from tokenlane import Aggregator, instrument, label

PROMPTS = [
    "What is the capital of France?",
    "Count from 1 to 100.",
    "Write a Python function that reverses a string.",
    "Say hello in one word.",
    "Translate to English: Größere Äpfel schmecken süß.",
    "What does 你好 mean? 🙂",
    "  Add these:\t12345 + 67890\n",
    "Explain how a tide works.",
]


async def ask(session: aiohttp.ClientSession, model: str, id: int, prompt: str) -> bytes | None:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": 32,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    try:
        with label(id):
            async with session.post("/v1/chat/completions", json=body) as response:
                return await response.read()
    except (aiohttp.ClientError, TimeoutError):
        return None  # the report has it as failed, with the cause


async def run(agg: Aggregator, url: str, model: str, users: int, rounds: int = 1) -> dict[int, bytes | None]:
    """Send every prompt, `users` at a time, and return the replies by id."""
    waiting, replies = enumerate(PROMPTS * rounds), {}

    async def user(session: aiohttp.ClientSession) -> None:
        for id, prompt in waiting:
            replies[id] = await ask(session, model, id, prompt)

    # llama.cpp's server sometimes drops a connection that is used again.
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(force_close=True)) as session:
        instrument(session, agg, tags={"concurrency": users})
        await asyncio.gather(*(user(session) for _ in range(users)))
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("tokenizer")
    parser.add_argument("--model", help="the name that the server knows it by, if not the tokenizer's")
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--run-dir")
    options = parser.parse_args()
    with Aggregator(options.tokenizer, options.run_dir) as agg:
        asyncio.run(run(agg, options.url, options.model or options.tokenizer, options.users, options.rounds))
        print(agg.drain())


if __name__ == "__main__":
    main()

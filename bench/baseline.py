"""Count a file of request records as MLPerf endpoints counts its requests."""

import json

from transformers import AutoTokenizer

from tests.models import model


def chunk_texts(record):
    for chunk in record["chunks"]:
        if "sse" not in chunk:
            yield chunk["content"]
        elif "[DONE]" not in chunk["sse"] and (
            text := json.loads(chunk["sse"][6:])["choices"][0]["delta"].get("content")
        ):
            yield text


class Baseline:
    """Each chat prompt through `apply_chat_template`, texts in batches, and each output twice."""

    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(model(name), trust_remote_code=name == "kimi-k3-code")

    def texts(self, texts):
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            return [len(encoding) for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [len(self.tokenizer.encode(text)) for text in texts]  # Kimi's wrapper has only this serial loop

    def chat(self, messages):
        ids = self.tokenizer.apply_chat_template(messages, tokenize=True, add_generation_prompt=True)
        return len(ids if isinstance(ids, list) else ids["input_ids"])

    def count(self, path):
        """Return the ISL and OSL of each request, by its id."""
        with path.open("rb") as file:
            records = list(map(json.loads, file))
        requests = [record["request"] for record in records]
        if "prompt" in requests[0]:
            prompts = self.texts([request["prompt"] for request in requests])
        else:
            prompts = [self.chat(request["messages"]) for request in requests]
        replies = [list(chunk_texts(record)) for record in records]
        outputs = self.texts(["".join(reply) for reply in replies])
        self.texts(["".join(reply[1:]) for reply in replies])  # for TPOT
        return {record["id"]: counts for record, *counts in zip(records, prompts, outputs, strict=True)}

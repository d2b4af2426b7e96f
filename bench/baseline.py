"""What Tokenlane is measured against: MLPerf endpoints' way to count, and the best script that a user could write."""

import fastokens
import msgspec
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template

from tests.models import model


class Delta(msgspec.Struct, gc=False):
    content: str = ""


class Choice(msgspec.Struct, gc=False):
    delta: Delta


class Frame(msgspec.Struct, gc=False):
    choices: list[Choice]


_decode = msgspec.json.Decoder(Frame).decode


def frame_texts(frames):
    """The last read has [DONE]."""
    return [text for frame in frames[:-1] if (text := _decode(frame[6:]).choices[0].delta.content)]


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
            records = list(map(msgspec.json.decode, file))
        replies = [[chunk["content"] for chunk in record["chunks"]] for record in records]
        counts = self.exchanges([record["request"] for record in records], replies)
        return {record["id"]: pair for record, pair in zip(records, counts, strict=True)}

    def exchanges(self, requests, replies):
        if "prompt" in requests[0]:
            prompts = self.texts([request["prompt"] for request in requests])
        else:
            prompts = [self.chat(request["messages"]) for request in requests]
        outputs = self.texts(["".join(reply) for reply in replies])
        self.texts(["".join(reply[1:]) for reply in replies])  # for TPOT
        return list(map(list, zip(prompts, outputs, strict=True)))


class Script:
    """A compiled template and the fastest exact engine, once. It stores nothing, times nothing and makes no report."""

    def __init__(self, name):
        self._template = _compile_jinja_template(AutoTokenizer.from_pretrained(model(name)).chat_template)
        self._engine = fastokens.Tokenizer.from_file(f"{model(name)}/tokenizer.json")

    def totals(self, exchanges):
        """Return the total ISL and OSL of some bodies and their frames."""
        prompts = [self._template.render(**body, add_generation_prompt=True) for body, _ in exchanges]
        replies = [
            "".join([_decode(frame[6:]).choices[0].delta.content for frame in frames[:-1]]) for _, frames in exchanges
        ]
        return [len(self._engine.encode_batch_flat(texts, False, False)[0]) // 4 for texts in (prompts, replies)]

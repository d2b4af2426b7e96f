"""Inputs with their right counts: stored for real tokenizers, and asked of the libraries for the small ones."""

import functools
import gzip
import json
from pathlib import Path

import tokenizers
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from tests.fixtures import fixture
from tests.models import SMALL, model, shared
from tests.small_tokenizers import mended
from tests.support import read_lines

ADDED = ["<s>", "</s>", "<|im_end|>", "</think>", "<turn>", "[EOS]", "<|open|>", "<|reserved_token_1100|>"]
TEXTS = [
    *(text for name in ADDED for text in (name, f"a {name} b{name}\n{name[:-1]}")),
    "cafe\u0301 café \u212b \u1112\u1161\u11ab \u0958",  # NFC changes these
    "🦩 ᚠ \U00020000",  # no small tokenizer has these, but as bytes
]


def vectors(name, with_code=False):
    """Return cases with `input`, `tokens`, and `tokens_literal` and `tokens_transformers` where they may differ."""
    cases = [case for case in _cases(name) if bool(case.get("needs_model_code")) == with_code]
    assert len(cases) > 10
    return cases


@functools.cache
def _cases(name):
    if name not in ("smollm2", *SMALL):
        with gzip.open(shared(f"vectors/{name}.jsonl.gz")) as file:
            return list(map(json.loads, file))
    cases = read_lines(fixture("vectors/smollm2.jsonl"))
    if name == "smollm2":
        return cases
    inputs = [*(case["input"] for case in cases), *({"text": text} for text in TEXTS)]
    return list((_ask_wrapper if "kimi" in name else _ask_libraries)(name, inputs))


def _ask_libraries(name, inputs):
    file = tokenizers.Tokenizer.from_file(str(Path(model(name), "tokenizer.json")))
    library = transformers.AutoTokenizer.from_pretrained(model(name))

    def count(text, literal=False):
        file.encode_special_tokens = literal
        return len(file.encode(text, add_special_tokens=False))

    for item in inputs:
        if "text" in item:
            text = mended(item["text"])
            literal = count(text, literal=True)
        elif library.chat_template:
            text = library.apply_chat_template(item["messages"], tokenize=False, **_options(item))
            literal = count(text)
        else:
            continue
        loaded = len(library.encode(text, add_special_tokens=False))
        yield {"input": item, "tokens": count(text), "tokens_literal": literal, "tokens_transformers": loaded}


def _ask_wrapper(name, inputs):
    code, template = wrapper("small-kimi-k3"), Path(model(name), "chat_template.jinja")
    for item in inputs:
        if "text" in item:
            recognized, literal = (len(code.encode(item["text"], allow)) for allow in (True, False))
            yield {"input": item, "tokens": recognized, "tokens_literal": literal}
        elif template.exists():
            options = _options(item) | {"chat_template": template.read_text(), "bos_token": code.bos_token}
            [text], _ = render_jinja_template([item["messages"]], **options)
            yield {"input": item, "tokens": len(code.encode(text))}
        else:
            ids = code.apply_chat_template(item["messages"], tokenize=True, **_options(item))
            yield {"input": item, "tokens": len(ids), "needs_model_code": True}


def _options(chat):
    return {"add_generation_prompt": chat.get("add_generation_prompt", True)}


def wrapper(name):
    """Return the oracle for `kimi-k3` or `small-kimi-k3`."""
    return transformers.AutoTokenizer.from_pretrained(model(f"{name}-code"), trust_remote_code=True)

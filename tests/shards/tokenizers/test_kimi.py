"""Kimi's cuts and chats, held to the real wrapper."""

import random
import shutil
from pathlib import Path

import pytest

from shards.tokenizers import kimi_cuts
from tests.models import SMALL, model
from tests.shards.folders import BACKENDS, HI, Loads, counter, outcomes, rendered
from tests.shards.vectors import wrapper as load_wrapper
from tokenlane import SetupError, TokenCounter

TEXTS = {
    "ordinary": "It's 12345 o'clock.\n\n  吞吐量 THEY'LL say HTTPServer 👩\u200d💻",
    "special": "a<|end_of_msg|> [EOS]<|reserved_token_163700|><|reserved_token_1100|><|open|",
    "far past a run": "x" * 130_007,
    "far past a slice": "ab " * 410_001,
    "a special token on a cut": "=" * 24_997 + "[EOS]" + "=" * 9,
    "separators are spaces": "a" + " \x1c" * 12_501 + "a",
}
for step in (-1, 0, 1):
    TEXTS[f"letters {step:+}"] = "to " + ("word" * 6251)[: 25_000 + step] + " end"
    TEXTS[f"spaces {step:+}"] = "a" + " " * (25_000 + step) + "b"
    TEXTS[f"astral {step:+}"] = "😀" * (25_000 + step)
    TEXTS[f"second cut {step:+}"] = "7" * (50_000 + step)
    TEXTS[f"slice {step:+}"] = ("tokens " * 57_144)[: 400_000 + step]


@pytest.fixture(scope="module", params=["kimi-k3", "small-kimi-k3"])
def k3(request):
    return request.param


@pytest.fixture(scope="module")
def wrapper(k3):
    return load_wrapper(k3)


def test_texts_count_as_in_the_wrapper(k3, wrapper):
    loads = Loads(k3)
    for policy in ("recognize", "literal"):
        expected = {name: len(wrapper.encode(text, policy == "recognize")) for name, text in TEXTS.items()}
        for backend in BACKENDS if k3 in SMALL else ["native"]:
            counts = loads.counter(backend, special_tokens=policy).count(TEXTS.values())
            assert dict(zip(TEXTS, counts, strict=True)) == expected, (policy, backend)


def test_encode_makes_the_cuts(k3, wrapper):
    text = "ab " * 150_001
    ids = counter(k3).encode([text.encode()])
    assert len(ids) == 150_003
    assert ids == wrapper.encode(text, False)


def test_surrogate_pairs_are_joined_before_the_cut(k3):
    halves, whole = counter(k3).count(["a" + "\ud83d\ude00" * 13_000, "a" + "😀" * 13_000])
    assert halves == whole


def test_k3_chats_name_the_flag_and_text_still_counts(k3):
    chat, text = counter(k3).count([{"messages": HI}, " a"])
    assert (chat.code, text) == ("needs_model_code", 1)
    assert "--trust-remote-code" in chat.message


def test_k3_chats_count_as_in_the_wrapper(k3, wrapper):
    trusted = TokenCounter(model(f"{k3}-code"), trust_remote_code=True)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    for content in ("Hi <|end_of_msg|>", "=" * 60_000):
        messages = [{"role": "user", "content": content}]
        expected = wrapper.apply_chat_template(messages, tools=tools, tokenize=True, add_generation_prompt=True)
        assert trusted.count([{"messages": messages, "tools": tools}]) == [len(expected)]


@pytest.mark.parametrize("name", ["kimi-k2", "small-kimi-k2"])
def test_k2_sorts_the_keys_of_tools(name):
    tools = [{"type": "function", "function": {"parameters": {}, "name": "f"}}]
    text = rendered(counter(name), {"messages": HI, "tools": tools})
    assert text.index('"name"') < text.index('"parameters"') < text.index('"type"')


def test_a_chat_is_cut_afresh_after_each_named_token():
    code, run = load_wrapper("small-kimi-k3"), "=" * 24_998
    body = {"messages": HI, "chat_template": "{{ run }}[EOS]{{ run }}", "chat_template_kwargs": {"run": run}}
    text = f"{run}[EOS]{run}"
    # transformers passes this keyword when it encodes a chat, and with it the wrapper splits at its named tokens.
    by_parts, whole = len(code.encode(text, add_special_tokens=False)), len(code.encode(text))
    assert by_parts != whole
    assert counter("small-kimi-k2").count([body, text]) == [by_parts, whole]


K25 = """
from transformers import PreTrainedTokenizer


class Typed(PreTrainedTokenizer):
    vocab_size = 1

    def get_vocab(self):
        return {"[BOS]": 0}

    def apply_chat_template(self, conversation, tools=None, **options):
        typed = "".join(f"type {tool['function']['name']} = () => any;" for tool in tools or [])
        return super().apply_chat_template(conversation, tools=tools, tools_ts_str=typed, **options)
"""


def test_k25_needs_its_code_only_for_tools(tmp_path):
    shutil.copytree(model("small-kimi-k2"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenization_moonshot.py").write_text(K25)
    (tmp_path / "chat_template.jinja").write_text("[BOS]{{ tools_ts_str }}{{ messages[0].content }}")
    config = tmp_path / "tokenizer_config.json"
    config.write_text(config.read_text().replace("kimi.TikTokenTokenizer", "moonshot.Typed"))
    bodies = [{"messages": HI}, {"messages": HI, "tools": [{"type": "function", "function": {"name": "f"}}]}]
    plain, typed = (len(load_wrapper("small-kimi-k3").encode(t)) for t in ("[BOS]Hi", "[BOS]type f = () => any;Hi"))
    assert outcomes(TokenCounter(tmp_path), bodies) == [plain, "needs_model_code"]
    assert outcomes(TokenCounter(tmp_path, trust_remote_code=True), bodies) == [plain, typed]


def test_k3s_code_cannot_continue_a_message():
    trusted = TokenCounter(model("small-kimi-k3-code"), trust_remote_code=True)
    assert outcomes(trusted, [{"messages": HI, "continue_final_message": True}]) == ["unsupported"]


@pytest.mark.parametrize("whole_lines", [True, False])
def test_a_vocabulary_cut_short_is_refused(tmp_path, whole_lines):
    shutil.copy(Path(model("small-kimi-k2")) / "tokenizer_config.json", tmp_path)
    lines = (Path(model("small-kimi-k2")) / "tiktoken.model").read_text().splitlines(keepends=True)
    (tmp_path / "tiktoken.model").write_text("".join(lines[:500]) + ("" if whole_lines else "YW"))
    with pytest.raises(SetupError, match="cut short"):
        TokenCounter(tmp_path)


def obvious_cut(text):
    pieces, run = [[]], 0
    for index, character in enumerate(text):
        new_slice = index > 0 and index % kimi_cuts.SLICE == 0
        run = run + 1 if index and not new_slice and character.isspace() == text[index - 1].isspace() else 1
        if new_slice or run > kimi_cuts.RUN:
            pieces.append([])
            run = 1
        pieces[-1].append(character)
    return ["".join(piece) for piece in pieces]


def runs(rng, lengths, count):
    alphabets = [" \n\x1c\x1f\x85\u3000", "a中😀\u200b\x00"]
    rng.shuffle(alphabets)
    return "".join("".join(rng.choices(alphabets[index % 2], k=rng.choice(lengths))) for index in range(count))


@pytest.mark.parametrize("seed", range(6))
def test_the_fast_cutter_is_the_obvious_one(seed):
    lengths = [1, 7, *(base + step for base in (12_500, 25_000, 50_000, 75_000) for step in (-1, 0, 1))]
    text = runs(random.Random(seed), lengths, 16)
    assert kimi_cuts.cut(text) == obvious_cut(text)


def test_the_fast_cutter_is_the_obvious_one_at_every_alignment(monkeypatch):
    for name, value in (("SLICE", 160), ("RUN", 10), ("_STRIDE", 5)):
        monkeypatch.setattr(kimi_cuts, name, value)
    rng = random.Random(0)
    for _ in range(3000):
        text = runs(rng, range(1, 34), rng.randrange(24))
        assert kimi_cuts.cut(text) == obvious_cut(text)

"""Small tokenizers with the pipelines and file layouts of the large ones in ../shared, for tests that run without it.

Each is trained in a second on the texts of the fixtures' vectors, so its tokens cover many scripts.
"""

import base64
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.fixtures import fixture
from tests.support import read_lines

SIZE = 1000
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# It takes a call's arguments as an object, and fails on content that is not a string.
TAKES_OBJECTS = """\
{{ bos_token }}
{%- if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\\n' + m.content }}
{%- for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
# It takes a call's arguments as a string, and shows the call only where the content is null.
TAKES_STRINGS = """\
{{ bos_token }}
{%- for m in messages %}<turn>{{ m.role }}
{% if m.content is none %}
{%- for c in m.tool_calls %}{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}
{%- else %}{{ m.content | trim }}{% endif %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant{% endif %}"""
KIMI_NAMES = ["[BOS]", "[EOS]", "[UNK]", "[PAD]", "<|im_start|>", "<|im_end|>", "<|end_of_msg|>"]
KIMI_NOT_FLAGGED = ["<|open|>", "<|close|>", "<|sep|>"]


def mended(text):
    """The libraries refuse a lone surrogate, which counts as U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _train(pre_tokenizer, texts=(), **options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    cases = read_lines(fixture("vectors/smollm2.jsonl"))
    corpus = [mended(case["input"].get("text", ""))[:2000] for case in cases]
    trainer = trainers.BpeTrainer(vocab_size=SIZE, max_token_length=16, show_progress=False, **options)
    tokenizer.train_from_iterator([*corpus, *texts], trainer)
    return tokenizer


def _byte_level(pattern, texts=()):
    stages = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return _train(pre_tokenizers.Sequence(stages), texts, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def _save(folder, tokenizer, special, template):
    """The tokenizer adds a BOS to every text, which no count may include."""
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))


def nfc(folder):
    """As Qwen's: NFC, a split pattern, bytes, and added tokens that are not special."""
    tokenizer = _byte_level(PATTERN, ["x a"] * 50)
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in ("<think>", "</think>")])
    _save(folder, tokenizer, ["<|im_start|>", "<|im_end|>"], TAKES_OBJECTS)


def _byte_fallback(*first):
    """Spaces become ▁, and nothing splits a text. A character that it lacks is spelled in `<0x00>` to `<0xFF>`."""
    trained = json.loads(_train(pre_tokenizers.Metaspace()).to_str())["model"]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    merges = list(map(tuple, trained["merges"]))
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def fallback(folder):
    """As Gemma's."""
    _save(folder, _byte_fallback(), ["<turn>"], TAKES_STRINGS)


def prepend(folder):
    """As Mistral 7B's: a space goes before each text, and there is no template."""
    _save(folder, _byte_fallback(normalizers.Prepend("▁")), [], None)


def kimi_k3(folder):
    """A `tiktoken.model`, and a config that names code which is not there.

    Its tokens span the places where Kimi's pattern splits and its wrapper cuts, so a wrong split changes a count.
    """
    runs = [unit * 16 for unit in ("x", "=", " ", "7", "😀", "word", " \x1c")]
    trained = _byte_level(r" ?\S+|\s+", [*runs, "ab ab tokens tokens"] * 50)
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = dict(enumerate((byte for byte in range(256) if byte not in printable), 256))
    tokens = [trained.id_to_token(rank).translate(hidden).encode("latin-1") for rank in range(SIZE)]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    names = enumerate(KIMI_NAMES + KIMI_NOT_FLAGGED, SIZE)
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {index: {"content": name, "special": name in KIMI_NAMES} for index, name in names},
        "additional_special_tokens": KIMI_NAMES[4:],
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def kimi_k2(folder):
    """The same with a template."""
    kimi_k3(folder)
    (folder / "chat_template.jinja").write_text(TAKES_OBJECTS)


BUILDERS = {
    "small-nfc": nfc,
    "small-fallback": fallback,
    "small-prepend": prepend,
    "small-kimi-k2": kimi_k2,
    "small-kimi-k3": kimi_k3,
}

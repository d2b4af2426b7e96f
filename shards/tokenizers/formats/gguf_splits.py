"""How llama.cpp (b9222) splits a text before it merges, for each name in `tokenizer.ggml.pre`.

These are llama.cpp's splits, which are not always those of the model's tokenizer.json. It applies no NFC, and where
a pattern asks for a letter's case, it takes any letter outside ASCII for both cases and a combining mark for neither.
"""

from typing import NamedTuple

from shards.tokenizers.patterns import CONTRACTIONS, GPT2, LEAD, LLAMA3, QWEN2, QWEN3_5, SPACES, by_case


class Splits(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before left
    whole_words: bool = False  # a piece that is a token is not merged
    bos: bool = False  # unless the file says otherwise


_UPPER = r"[^\P{L}a-z]"
_LOWER = r"[^\P{L}A-Z]"
_TEKKEN = by_case(_UPPER, _LOWER, "", r"\p{N}")
_GPT4O = by_case(_UPPER, _LOWER, f"{CONTRACTIONS}?", r"\p{N}{1,3}")
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    # llama.cpp does not count ~ among the symbols.
    rf"|(?:[^\r\n\p{{L}}\p{{P}}\p{{S}}]|~)?[\p{{L}}\p{{M}}]+| ?(?:\p{{P}}|[^\P{{S}}~])+[\r\n]*|{SPACES}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "(?:(?!\\s)[\u0800-龥가-\ud7ff])+", r"\p{N}")
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef\U0002f800-\U0002fa1f"
_KIMI = rf"[{_HAN}]+|{LEAD}[^\P{{L}}{_HAN}]+{CONTRACTIONS}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
_BLOOM = " ?[^(\\s|.,!?…。，、।۔،)]+"
_SEED = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{SPACES}"

_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano pixtral": Splits((LLAMA3,), True, True),
    "dbrx smaug-bpe glm4 chatglm-bpe": Splits((LLAMA3,)),
    "glm5": Splits((LLAMA3,), True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": Splits((QWEN2,)),
    "bailingmoe bailingmoe2 llada-moe": Splits((QWEN2,)),
    "qwen35": Splits((QWEN3_5,)),
    "gpt-4o llama4 kanana2 minimax-m2": Splits((_GPT4O,)),
    "tekken": Splits((_TEKKEN,), True, True),
    "deepseek-v3 hunyuan-dense joyai-llm": Splits(_DEEPSEEK),
    "deepseek-coder": Splits(_DEEPSEEK_CODER),
    "kimi-k2": Splits((_KIMI,)),
    "seed-coder": Splits((_SEED,)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Splits((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splits((r"\p{N}", GPT2)),
    "falcon": Splits((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9][0-9][0-9]")),
    "default": Splits((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "bloom poro-chat gpt3-finnish": Splits((_BLOOM,)),
    "viking": Splits((_BLOOM, r"\p{N}")),
}
SPLITS = {name: splits for names, splits in _BY_NAMES.items() for name in names.split()}

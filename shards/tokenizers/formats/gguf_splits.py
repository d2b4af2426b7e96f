"""How llama.cpp (b9222) splits a text before it merges, for each name in `tokenizer.ggml.pre`.

These are llama.cpp's splits, which are not always those of the model's tokenizer.json. It applies no NFC.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shards.tokenizers.patterns import (
    DIGIT,
    GGUF_BLOOM,
    GGUF_DEEPSEEK,
    GGUF_DEEPSEEK_CODER,
    GGUF_DEFAULT,
    GGUF_FALCON,
    GGUF_GPT4O,
    GGUF_KIMI,
    GGUF_SEED,
    GGUF_TEKKEN,
    GPT2,
    LLAMA3,
    QWEN2,
    QWEN3_5,
)


class Splits(NamedTuple):
    patterns: Sequence[str]  # each splits the pieces that the one before left
    whole_words: bool = False  # a piece that is a token is not merged
    bos: bool = False  # unless the file says otherwise


_BY_NAMES = {
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano pixtral": Splits((LLAMA3,), True, True),
    "dbrx smaug-bpe glm4 chatglm-bpe": Splits((LLAMA3,)),
    "glm5": Splits((LLAMA3,), True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": Splits((QWEN2,)),
    "bailingmoe bailingmoe2 llada-moe": Splits((QWEN2,)),
    "qwen35": Splits((QWEN3_5,)),
    "gpt-4o llama4 kanana2 minimax-m2": Splits((GGUF_GPT4O,)),
    "tekken": Splits((GGUF_TEKKEN,), True, True),
    "deepseek-v3 hunyuan-dense joyai-llm": Splits(GGUF_DEEPSEEK),
    "deepseek-coder": Splits(GGUF_DEEPSEEK_CODER),
    "kimi-k2": Splits((GGUF_KIMI,)),
    "seed-coder": Splits((GGUF_SEED,)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Splits((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splits((DIGIT, GPT2)),
    "falcon": Splits(GGUF_FALCON),
    "default": Splits(GGUF_DEFAULT),
    "bloom poro-chat gpt3-finnish": Splits((GGUF_BLOOM,)),
    "viking": Splits((GGUF_BLOOM, DIGIT)),
}
SPLITS = {name: splits for names, splits in _BY_NAMES.items() for name in names.split()}

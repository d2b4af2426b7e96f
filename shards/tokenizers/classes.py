"""The tokenizer classes of transformers 5 that are known to leave a published pipeline as it is."""

from typing import Any

from shards.tokenizers import patterns
from shards.tokenizers.folder import Folder
from shards.tokenizers.vocabulary import MARKS_SPACES, NFC, Pipeline, byte_level

GENERIC = {"PreTrainedTokenizerFast", "TokenizersBackend", "PreTrainedTokenizer", "PreTrainedTokenizerBase"}
# For these model types AutoTokenizer ignores the class that the config names.
FORCED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    "hyperclovax_vision_v2": "GPT2Tokenizer",
    "siglip2": "Siglip2Tokenizer",
}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_QWEN_TOKENS = ["<|endoftext|>"]
# What each class builds: its normalizers, its splitters, whether it falls back to bytes, and the tokens that it adds.
_BUILT: dict[str, tuple[list[Any], list[Any], bool, list[str]]] = {
    "Qwen2Tokenizer": ([NFC], byte_level([patterns.QWEN2]), False, _QWEN_TOKENS),
    "Qwen3_5Tokenizer": ([NFC], byte_level([patterns.QWEN3_5]), False, _QWEN_TOKENS),
    "GemmaTokenizer": ([MARKS_SPACES], [_AT_SPACES], True, ["<unk>", "<bos>", "<eos>", "<pad>", "<mask>"]),
}


def keeps(pipeline: Pipeline, folder: Folder, repairs: bool) -> bool:
    """Tell whether the server's tokenizer counts as this pipeline does. False means that only transformers knows."""
    name = FORCED.get(folder.model_type) or folder.tokenizer_class or (folder.model or {}).get("tokenizer_class")
    if folder.config.get("split_special_tokens") or folder.config.get("fix_mistral_regex"):
        return False
    if name in GENERIC or not (name or folder.model_type):
        return True
    name = (name or "").removesuffix("Fast")
    model = pipeline.settings
    if name == "LlamaTokenizer" and pipeline.splits_by("ByteLevel"):
        # As DeepSeek's. transformers knows that the class is wrong. SGLang uses it, and puts back all but the model.
        return pipeline.only_merges or not repairs
    if (
        name not in _BUILT
        or not pipeline.only_merges
        or model.get("type") != "BPE"
        or folder.config.get("add_prefix_space")
    ):
        return False
    normalizers, splitters, byte_fallback, tokens = _BUILT[name]
    found = [stage | {"trim_offsets": False} if stage["type"] == "ByteLevel" else stage for stage in pipeline.splitters]
    same = (pipeline.normalizers, found, bool(model.get("byte_fallback"))) == (normalizers, splitters, byte_fallback)
    # A class starts with no added tokens, and takes those of the config if it lists any.
    listed = {token["content"] for token in folder.declared.values()} or set(pipeline.added)
    return same and set(pipeline.added) == listed and listed.issuperset(tokens)

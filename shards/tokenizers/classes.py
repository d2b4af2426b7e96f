"""The tokenizer classes of transformers 5 that are known to leave a published pipeline as it is."""

from typing import Any

from shards.tokenizers import patterns
from shards.tokenizers.folder import Folder
from shards.tokenizers.vocabulary import Pipeline

GENERIC = {"PreTrainedTokenizerFast", "TokenizersBackend", "PreTrainedTokenizer", "PreTrainedTokenizerBase"}
# For these model types AutoTokenizer ignores the class that the config names.
FORCED = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    "hyperclovax_vision_v2": "GPT2Tokenizer",
    "siglip2": "Siglip2Tokenizer",
}
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_QWEN_TOKENS = ["<|endoftext|>"]
# What each class builds: its normalizers, its splitters, whether it falls back to bytes, and the tokens that it adds.
_BUILT: dict[str, tuple[list[Any], list[Any], bool, list[str]]] = {
    "Qwen2Tokenizer": ([{"type": "NFC"}], patterns.byte_level([patterns.QWEN2]), False, _QWEN_TOKENS),
    "Qwen3_5Tokenizer": ([{"type": "NFC"}], patterns.byte_level([patterns.QWEN3_5]), False, _QWEN_TOKENS),
    "GemmaTokenizer": ([_MARKS_SPACES], [_AT_SPACES], True, ["<unk>", "<bos>", "<eos>", "<pad>", "<mask>"]),
}


def keeps(pipeline: Pipeline, folder: Folder, repairs: bool) -> bool:
    """Tell whether the server's tokenizer counts as this pipeline does. False means that only transformers knows."""
    declared = folder.config.get("tokenizer_class")
    name = FORCED.get(folder.model_type) or declared or (folder.model or {}).get("tokenizer_class")
    if folder.config.get("split_special_tokens") or folder.config.get("fix_mistral_regex"):
        return False
    if name in GENERIC or not (name or folder.model_type):
        return True
    name = (name or "").removesuffix("Fast")
    model = pipeline.settings
    marked = any(map(model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")))
    if name == "LlamaTokenizer" and any(stage["type"] == "ByteLevel" for stage in pipeline.splitters):
        # As DeepSeek's. transformers knows that the class is wrong. SGLang uses it, and puts back all but the model.
        return not (repairs and marked)
    if name not in _BUILT or marked or model.get("type") != "BPE" or folder.config.get("add_prefix_space"):
        return False
    normalizers, splitters, byte_fallback, tokens = _BUILT[name]
    found = [stage | {"trim_offsets": False} if stage["type"] == "ByteLevel" else stage for stage in pipeline.splitters]
    same = (pipeline.normalizers, found, bool(model.get("byte_fallback"))) == (normalizers, splitters, byte_fallback)
    # A class starts with no added tokens, and takes those of the config if it lists any.
    added = {token["content"] for token in pipeline.added}
    listed = {token["content"] for token in folder.declared.values()} or added
    return same and added == listed and added.issuperset(tokens)

"""Meta's `tokenizer.model` for Llama 3 and 4: tiktoken ranks, whose pattern and special tokens are in Meta's code."""

from pathlib import Path

from shards.errors import BadTokenizer
from shards.tokenizers import patterns
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.formats import ranks
from shards.tokenizers.vocabulary import Ranks


def _reserved(kind: str, start: int, stop: int) -> str:
    return " ".join(f"{kind}reserved_special_token_{number}" for number in range(start, stop))


# The special tokens in order of id, without their <| and |>.
_LLAMA3 = f"""
    begin_of_text end_of_text {_reserved("", 0, 2)} finetune_right_pad_id step_id
    start_header_id end_header_id eom_id eot_id python_tag image {_reserved("", 2, 246)}
"""
_LLAMA4 = f"""
    begin_of_text end_of_text fim_prefix fim_middle fim_suffix header_start header_end eom eot step
    {_reserved("text_post_train_", 0, 6)} python_start python_end finetune_right_pad
    {_reserved("text_post_train_", 8, 69)} image_start image_end {_reserved("vision_", 0, 2)}
    tile_x_separator tile_y_separator {_reserved("vision_", 2, 6)} image {_reserved("vision_", 6, 7)} patch
    {_reserved("vision_", 7, 1048)} {_reserved("reasoning_", 0, 8)} reasoning_thinking_start reasoning_thinking_end
    {_reserved("", 0, 904)}
"""
# The file does not say whose it is, so it is known by its number of tokens.
_MODELS = {128_000: (patterns.LLAMA3, _LLAMA3, "<|eot_id|>"), 200_000: (patterns.O200K, _LLAMA4, "<|eot|>")}


def load(file: Path, folder: Folder) -> Contents:
    tokens = ranks.read(file)
    if len(tokens) not in _MODELS or max(tokens.values()) != len(tokens) - 1:
        raise BadTokenizer(
            f"{file} is a tiktoken vocabulary of {len(tokens):,} tokens, not Llama 3's 128,000 or Llama 4's 200,000: "
            "it is cut short, or is another model's; download it again, or give that model's tokenizer.json"
        )
    pattern, listed, end_of_turn = _MODELS[len(tokens)]
    names = {index: f"<|{name}|>" for index, name in enumerate(listed.split(), len(tokens))}
    # A fine-tuned model renames reserved tokens in its config.
    declared = {index: token["content"] for index, token in folder.declared.items() if index >= len(tokens)}
    controls = {name: index for index, name in names.items() if index not in declared}
    controls |= {name: index for index, name in declared.items()}
    variables = {"bos_token": "<|begin_of_text|>", "eos_token": end_of_turn} | folder.variables
    return Contents(family="llama", vocabulary=Ranks(tokens, pattern, controls), variables=variables, leading=1)

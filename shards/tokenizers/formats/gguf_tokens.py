"""The tokens that llama.cpp finds in a text before it splits. It overrules a GGUF file's types for some names."""

from shards.text import Json
from shards.tokenizers.pieces import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from shards.tokenizers.vocabulary import added_token

# Each of these is a control, whatever its type.
_ENDS = """
    <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> <|endoftext|> </s>
    <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> <turn|> <|tool_response> <｜end▁of▁sentence｜>
"""
# So is one of these, unless the file gives an id for its role.
_BY_ROLE = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLDER_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


def types(values: Json, names: list[str]) -> list[int]:
    """Return each token's type, as llama.cpp has it after loading."""
    found: list[int] = (values.get("tokenizer.ggml.token_type") or [NORMAL] * len(names))[: len(names)]
    ids = {name: index for index, name in enumerate(names)}
    changes = dict.fromkeys(_ENDS.split(), CONTROL) | dict.fromkeys(_HARMONY, USER_DEFINED)
    for role, candidates in _BY_ROLE.items():
        if not any(f"tokenizer.ggml.{key}_token_id" in values for key in (role, _OLDER_ROLES.get(role, role))):
            changes |= dict.fromkeys([name for name in candidates.split() if name in ids][:1], CONTROL)
    if ids.keys() >= {"<|return|>", "<|call|>"} or ids.keys() >= {"<|calls|>", "<|flush|>"}:
        changes["<|end|>"] = USER_DEFINED
    if "<|tool_response>" in ids:  # in Gemma 4, this is an HTML tag
        changes["</s>"] = NORMAL
    for name in changes.keys() & ids.keys():
        found[ids[name]] = changes[name]
    return found


def added_tokens(values: Json, names: list[str], kinds: list[int]) -> list[Json]:
    tokens = [
        added_token(index, name, kind != USER_DEFINED)
        for index, (name, kind) in enumerate(zip(names, kinds, strict=True))
        if kind in (CONTROL, UNKNOWN, USER_DEFINED)
    ]
    if any(name in values.get("general.name", "").lower() for name in ("phi-3", "phi3")):
        for token in tokens:
            token["rstrip"] = token["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    return tokens

"""What vLLM and SGLang make of a folder. Both load it through transformers, whose classes rebuild its pipeline.

Importing transformers takes 3 s, so it is asked only where its answer may differ from the file.
"""

import fnmatch
from typing import Any

from shards.errors import MissingPackage, SetupError
from shards.tokenizers import auto_tokenizer, classes
from shards.tokenizers.contents import Contents
from shards.tokenizers.folder import Folder
from shards.tokenizers.loading import Loading
from shards.tokenizers.vocabulary import Pipeline

GGUF_DOUBT = "this server does not tokenize a GGUF file as llama.cpp does; name the tokenizer that it was given"
# For these model types, AutoTokenizer hands a folder with a tekken.json to mistral-common. vLLM forbids that.
_MISTRAL_TYPES = ("mistral*", "ministral*", "mixtral", "pixtral", "voxtral*")
# vLLM goes around AutoTokenizer for these model types, and takes the file as it is.
_TAKEN_AS_IS = {"internlm2", "step3_vl", "step3p7", "step5", "step5_vl", "unlimited-ocr", "unlimited_ocr"}
# In transformers 4 these classes added a BOS unless the config said otherwise, and SGLang keeps it so.
_ADDED_A_BOS = {
    *(f"{model}Tokenizer{fast}" for model in ("Llama", "CodeLlama", "Gemma") for fast in ("", "Fast")),
    "CohereTokenizerFast",
}


def prefers_mistral(folder: Folder, loading: Loading) -> bool:
    """Tell whether Mistral's own tokenizer file goes before a tokenizer.json."""
    if loading.mistral_beside_weights:
        return bool(fnmatch.filter(folder.names, "consolidated*.safetensors"))
    is_mistral = any(fnmatch.fnmatch(folder.model_type, pattern) for pattern in _MISTRAL_TYPES)
    return loading.auto_tokenizer and is_mistral and "tekken.json" in folder.names


def adjust(contents: Contents, folder: Folder, loading: Loading, trust: bool) -> Contents:
    """Return what the server has in place of the published file, or that file with a `doubt`."""
    if contents.mistral_file or contents.family in ("llama", "gguf"):
        return contents
    if folder.has_code and not trust and "AutoTokenizer" in folder.config["auto_map"]:
        contents.doubt = "the server may run this model's own tokenizer code; pass --trust-remote-code to run it too"
    elif not _is_kept(contents, folder, loading):
        try:
            contents = auto_tokenizer.contents(_load(contents, folder, loading, trust))
        except MissingPackage:
            contents.doubt = (
                "the server loads this tokenizer through transformers, which may change it; "
                "install Tokenlane with its 'transformers' extra to do the same"
            )
        except SetupError as error:
            contents.doubt = f"the server loads this tokenizer through transformers, but here {error}"
    # The file's own post-processor stays where the config turns the BOS off.
    if loading.repairs and folder.tokenizer_class in _ADDED_A_BOS and folder.config.get("add_bos_token") is not False:
        contents.leading = int("bos_token" in contents.variables)
        contents.trailing = 0
    return contents


def _is_kept(published: Contents, folder: Folder, loading: Loading) -> bool:
    if published.family != "tokenizer.json" or not isinstance(published.vocabulary, Pipeline):
        return False
    if folder.model_type in _TAKEN_AS_IS and not loading.repairs:
        return True
    return not folder.has_code and classes.keeps(published.vocabulary, folder, loading.repairs)


def _load(published: Contents, folder: Folder, loading: Loading, trust: bool) -> Any:
    tokenizer = auto_tokenizer.load(folder, trust)
    if not loading.repairs:
        return tokenizer
    declared = folder.tokenizer_class
    if type(tokenizer).__name__ == "TokenizersBackend" and declared and declared not in classes.GENERIC:
        tokenizer = auto_tokenizer.load(folder, trust, class_name=declared) or tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and published.family == "tokenizer.json":
        file = type(backend).from_file(str(folder.path / "tokenizer.json"))
        kinds = {type(each.pre_tokenizer) for each in (file, backend) if each.pre_tokenizer is not None}
        if len(kinds) == 2:
            backend.normalizer = file.normalizer
            backend.pre_tokenizer = file.pre_tokenizer
            backend.decoder = file.decoder
    return tokenizer

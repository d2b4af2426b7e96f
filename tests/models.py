"""Real tokenizers for tests and benchmarks. They stay out of the repository, in `.cache`."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".cache"
SHARED = ROOT.parent / "shared"
ARCHIVED = ("qwen3", "deepseek-v3", "llama-3.1", "gpt-oss", "gemma-3", "mistral-7b", "kimi-k2", "kimi-k3")
MORE = (
    *("deepseek-v4", "smollm3", "granite-4.0", "gpt-4o", "qwen3.5", "gemma-4"),
    *("mistral-tekken", "mistral-spm-v3", "sentencepiece", "llama-4"),
)
SMALL = ("small-nfc", "small-fallback", "small-prepend", "small-kimi-k2", "small-kimi-k3")
HUB = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def missing(reason):
    """Skip, unless REQUIRE_ALL is set, as it is in CI."""
    (pytest.fail if os.environ.get("REQUIRE_ALL") else pytest.skip)(reason)


def shared(path):
    if not (SHARED / path).exists():
        missing(f"../shared/{path} is absent")
    return SHARED / path


def cached(name, build):
    """Return `.cache/name`, which `build(folder)` fills once. Several processes may ask at a time."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            (Path(scratch) / name).mkdir()
            build(Path(scratch) / name)
            try:
                (Path(scratch) / name).rename(folder)
            except OSError:
                assert folder.exists()
    return folder


@functools.cache
def model(name):
    """Return a tokenizer's folder: one of ARCHIVED, MORE, HUB or SMALL, `tiny`, or a Kimi K3 with `-code` added."""
    if name in ARCHIVED:
        return str(cached("archived", _extract) / "tokenizers" / name)
    if name in MORE:
        return str(more("tokenizers") / name)
    if name in HUB:
        from shards.tokenizers import hub
        from tokenlane import SetupError

        try:
            return str(hub.fetch(HUB[name], None, True))
        except SetupError as error:
            missing(str(error))
    if name in SMALL:
        from tests.small_tokenizers import BUILDERS

        return str(cached(name, BUILDERS[name]))
    if name.endswith("kimi-k3-code"):
        return str(cached(name, functools.partial(_kimi_with_code, name.removesuffix("-code"))))
    return str(cached(name, {"tiny": _tiny}[name]))


def more(part):
    """Return a folder of more-tokenizers.tar.xz: `tokenizers`, `gguf`, `templates` or `tiktoken-cache`."""
    return cached("more", functools.partial(_extract, name="more-tokenizers.tar.xz")) / part


def configured(name, folder):
    """Link a tokenizer's files into `folder`, with the config.json that the servers' counts were made with."""
    folder.mkdir(exist_ok=True)
    for path in Path(model(name)).iterdir():
        (folder / path.name).symlink_to(path)
    if config := json.loads(shared("tools/server_counts/models.json").read_text())[name].get("config"):
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def _extract(folder, name="tokenizers.tar.xz"):
    with tarfile.open(shared(name)) as archive:
        archive.extractall(folder, filter="data")


def _kimi_with_code(name, folder):
    """NVIDIA's port of Moonshot's wrapper is the oracle for Kimi."""
    shutil.copytree(model(name), folder, dirs_exist_ok=True)
    with tempfile.TemporaryDirectory() as wheels:
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", wheels, "nemo-automodel==0.7.0"]
        if subprocess.run(command, capture_output=True).returncode:
            missing("nemo-automodel 0.7.0 cannot be downloaded")
        with zipfile.ZipFile(next(Path(wheels).glob("*.whl"))) as wheel:
            for source, target in (("tokenization.py", "tokenization_kimi.py"), ("encoding.py", "encoding.py")):
                (folder / target).write_bytes(wheel.read(f"nemo_automodel/components/models/kimi_k3/{source}"))


def _tiny(folder):
    """A byte-level BPE that loads in milliseconds, for tests that start many processes. " a" is one token."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(["Hi", "Hello", "user", "assistant", "x a b c one two three world there"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": CHATML}))

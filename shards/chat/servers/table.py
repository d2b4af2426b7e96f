"""The values of the `server` option."""

from shards.chat.servers.default import Rules
from shards.chat.servers.llama_cpp import LlamaCpp
from shards.chat.servers.sglang import Sglang
from shards.chat.servers.vllm import Vllm

SERVERS: dict[str, type[Rules]] = {rules.name: rules for rules in (Rules, Vllm, Sglang, LlamaCpp)}

"""gpt-oss's chats in the harmony format.

OpenAI's package writes the opening, with its tools as TypeScript. It can only return ids, so the turns are laid out
here, and their texts go to the engine. A text is always literal, and each is encoded alone.
"""

import datetime
import functools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from shards.chat.messages import Message, as_json, texts
from shards.errors import TokenError, describe
from shards.inputs import Prompt
from shards.text import Json
from shards.tokenizers.vocabulary import Ranks, Vocabulary

_RANKS = 199_998  # of o200k_base
_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
_MARK = "TOKENLANEINSTRUCTIONS"
# A turn: the texts of its header, its channel if any, and the texts of its content.
_Turn = tuple[list[str], str, list[str]]


class Harmony:
    def __init__(self, vocabulary: Vocabulary, date: datetime.date) -> None:
        self._vocabulary = vocabulary
        self._date = date
        self._opening = functools.lru_cache(32)(self._write_opening)

    @functools.cached_property
    def _encoding(self) -> Any:
        """harmony downloads its vocabulary unless a folder has it, so it is given the model's."""
        try:
            import openai_harmony
        except ImportError:
            raise TokenError(
                "missing_package", "gpt-oss's chats need openai-harmony: install Tokenlane with its 'harmony' extra"
            ) from None
        ranks = {token: rank for rank, token in self._vocabulary.tokens() if rank < _RANKS}
        before = os.environ.get(_FOLDER)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "o200k_base.tiktoken").write_bytes(Ranks(ranks, "", {}).file())
            os.environ[_FOLDER] = folder
            try:
                return openai_harmony.load_harmony_encoding("HarmonyGptOss")
            except Exception as error:
                return f"harmony does not take this tokenizer for gpt-oss's ({describe(error)})"
            finally:
                del os.environ[_FOLDER]
                if before is not None:
                    os.environ[_FOLDER] = before

    def _write_opening(self, effort: str | None, has_instructions: bool, functions: str) -> tuple[list[int], str]:
        """Return the ids of the system turn, and the developer's text with a mark for its instructions."""
        encoding = self._encoding
        if isinstance(encoding, str):
            raise TokenError("unsupported", encoding)
        import openai_harmony as harmony

        system = harmony.SystemContent(conversation_start_date=str(self._date))
        if effort is not None:
            if effort not in ("low", "medium", "high"):
                raise TokenError("unsupported", f"gpt-oss has no reasoning effort {effort!r}")
            system.reasoning_effort = harmony.ReasoningEffort(effort.title())
        developer = harmony.DeveloperContent(instructions=_MARK if has_instructions else None)
        described = [
            harmony.ToolDescription.new(function["name"], function.get("description") or "", function.get("parameters"))
            for function in json.loads(functions)
        ]
        if described:
            developer = developer.with_function_tools(described)
        turns = [(harmony.Role.SYSTEM, system), (harmony.Role.DEVELOPER, developer)]
        conversation = harmony.Conversation.from_messages([harmony.Message.from_role_and_content(*it) for it in turns])
        ids = encoding.render_conversation(conversation)
        start = ids.index(ids[0], 1)
        return ids[:start], encoding.decode(ids[start + 3 : -1])

    def _developer(self, effort: str | None, instructions: str | None, tools: list[Any]) -> tuple[list[int], _Turn]:
        opening, text = self._opening(effort, instructions is not None, json.dumps([it["function"] for it in tools]))
        return opening, (["developer"], "", [text.replace(_MARK, instructions or "", 1)])

    def render(self, messages: list[Message], arguments: Json) -> Prompt:
        instructions = None
        if messages[0]["role"] in ("system", "developer"):
            lead, *messages = messages
            instructions = _instructions(lead)
        tools = arguments.get("tools") or []
        opening, developer = self._developer(arguments.get("reasoning_effort"), instructions, tools)
        turns = [developer] if instructions or tools else []
        names = {call.get("id"): call["function"]["name"] for it in messages for call in it.get("tool_calls", ())}
        for message in messages:
            if message["role"] not in ("system", "developer"):
                turns += _turns(message, names)
            elif texts(message.get("content")):
                turns.append(self._developer(None, _instructions(message), [])[1])
        # Reasoning is kept only since the last answer.
        answered = max((at for at, (_, channel, _) in enumerate(turns) if channel == "final"), default=0)
        prompt = Prompt([])
        prompt.add_ids(opening)
        for at, (header, channel, content) in enumerate(turns):
            if channel != "analysis" or at > answered:
                self._add(prompt, "<|start|>", header)
                if channel:
                    self._add(prompt, "<|channel|>", [channel])
                self._add(prompt, "<|message|>", content)
                self._add(prompt, "<|call|>" if header[0].startswith("assistant to=") else "<|end|>", [])
        self._add(prompt, "<|start|>", ["assistant"])
        return prompt

    def _add(self, prompt: Prompt, control: str, texts: list[str]) -> None:
        prompt.add_ids([self._vocabulary.added[control]["id"]])
        prompt.segments += [(text, False) for text in texts if text]


def _instructions(message: Message) -> str | None:
    found = texts(message.get("content"))
    return "".join(found) if found else None


def _turns(message: Message, names: dict[Any, str]) -> list[_Turn]:
    role = message["role"]
    content = texts(message.get("content"))
    if role == "tool":
        name = names.get(message.get("tool_call_id"), "")
        return [([f"functions.{name}", " to=assistant"], "commentary", ["".join(content)])]
    if role != "assistant":
        return [([role], "", content)]
    reasoning = message.get("reasoning", message.get("reasoning_content"))
    thought: list[_Turn] = [([role], "analysis", [reasoning])] if reasoning else []
    if not message.get("tool_calls"):
        return [*thought, ([role], "final", content)] if content and content[0] else thought
    turns: list[_Turn] = [([role], "commentary", ["".join(content)]), *thought] if any(content) else thought
    for call in message["tool_calls"]:
        function = call["function"]
        arguments = as_json(function.get("arguments") or "")
        turns.append(([f"assistant to=functions.{function['name']}"], "commentary json", [arguments]))
    return turns

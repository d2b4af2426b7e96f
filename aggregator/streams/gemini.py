"""Gemini and Vertex AI: `generateContent`, streamed or not."""

from typing import Any

from aggregator.model.reply import Choice, text_of
from aggregator.model.usage import whole_number
from aggregator.streams.dialect import Dialect, Json, inner
from aggregator.streams.unread import layout
from shards.inputs import only_the_server
from shards.text import mend

# What a tool that the server ran gave back. The model did not write it.
_RESULTS = ("codeExecutionResult", "toolResponse", "functionResponse")
_ANNOTATIONS = {"thought", "thoughtSignature", "partMetadata", "videoMetadata", "mediaResolution"}


class Gemini(Dialect):
    name = "gemini"
    paths = (":generateContent", ":streamGenerateContent")
    fields = layout(
        "error promptFeedback modelStatus sdkHttpResponse",
        candidates=layout("finishMessage logprobsResult groundingAttributions", content=layout("parts")),
    )

    @staticmethod
    def prompt(body: Json, answered: bool) -> Json | None:
        if "contents" in body:
            raise only_the_server("Gemini's prompt format")
        return None

    @staticmethod
    def token_limit(body: Json) -> Any:
        config = inner(body, "generationConfig", "generation_config")
        return config.get("maxOutputTokens") or config.get("max_output_tokens")

    @staticmethod
    def owns(frame: Json) -> bool:
        return "candidates" in frame or "usageMetadata" in frame or "promptFeedback" in frame

    def add(self, time: int, frame: Json) -> None:
        reply = self._reply
        usage = inner(frame, "usageMetadata")
        answer, thoughts = (whole_number(usage.get(f"{part}TokenCount")) for part in ("candidates", "thoughts"))
        output = None if answer is None and thoughts is None else (answer or 0) + (thoughts or 0)
        reply.usage.take(usage.get("promptTokenCount"), output, thoughts, usage.get("cachedContentTokenCount"))
        if reason := inner(frame, "promptFeedback").get("blockReason"):
            reply.fail(f"the server blocked the prompt ({reason})")
        for candidate in frame.get("candidates") or ():
            choice = reply.choices[candidate.get("index", 0)]
            for part in inner(candidate, "content").get("parts") or ():
                self._part(choice, time, part)
            if reason := text_of(candidate, "finishReason"):
                choice.finished = True
                choice.finish_ns = time
                reply.finish(reason)

    def _part(self, choice: Choice, time: int, part: Json) -> None:
        if "text" in part:
            if text := text_of(part, "text"):
                (choice.reasoning if part.get("thought") else choice.content).add(time, text)
                self._reply.summarized |= bool(part.get("thought"))  # Gemini never sends its thoughts themselves
        elif call := inner(part, "functionCall", "toolCall"):
            name = text_of(call, "name") or text_of(call, "toolType")
            # Vertex can stream a call's arguments, in parts that have no name.
            key = len(choice.calls) - (not name)
            choice.add_call(time, key, name, call.get("args", call.get("partialArgs")))
        elif code := inner(part, "executableCode"):
            choice.add_call(time, len(choice.calls), "code", text_of(code, "code"))
        elif "inlineData" in part or "fileData" in part:
            self._reply.add_audio(choice, time)
        elif unknown := part.keys() - _ANNOTATIONS - {*_RESULTS, "functionCall"}:
            self._reply.cannot_read(time, mend(f"the reply has a part of the unknown kind {min(unknown)!r}"))

"""Gemini and Vertex AI: `generateContent`, streamed or not."""

from aggregator.model.reply import Choice, text_of, under
from aggregator.model.usage import inner, whole_number
from aggregator.streams.dialect import Dialect
from aggregator.streams.unread import layout
from shards.inputs import only_the_server
from shards.text import Json, mend

# The fields of a part that hold nothing that the model wrote: what a tool gave back, and annotations.
_NO_OUTPUT = frozenset(
    {"codeExecutionResult", "toolResponse", "functionResponse", "functionCall"}
    | {"thought", "thoughtSignature", "partMetadata", "videoMetadata", "mediaResolution"}
)


class Gemini(Dialect):
    name = "gemini"
    paths = (":generateContent", ":streamGenerateContent")
    limit_fields = (
        ("generationConfig", "maxOutputTokens"),
        ("generationConfig", "max_output_tokens"),
        ("generation_config", "maxOutputTokens"),
        ("generation_config", "max_output_tokens"),
    )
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
    def owns(frame: Json) -> bool:
        return "candidates" in frame or "usageMetadata" in frame or "promptFeedback" in frame

    def add(self, time: int, frame: Json) -> None:
        reply = self.reply
        usage = inner(frame, "usageMetadata")
        answer = whole_number(usage.get("candidatesTokenCount"))
        thoughts = whole_number(usage.get("thoughtsTokenCount"))
        output = None if answer is None and thoughts is None else (answer or 0) + (thoughts or 0)
        reply.usage.take(usage.get("promptTokenCount"), output, thoughts, usage.get("cachedContentTokenCount"))
        if reason := under(frame, "promptFeedback", "blockReason"):
            reply.fail(f"the server blocked the prompt ({reason})")
        for candidate in frame.get("candidates") or ():
            choice = reply.choices[candidate.get("index", 0)]
            for part in under(candidate, "content", "parts") or ():
                self._part(choice, time, part)
            reply.finish_choice(choice, time, text_of(candidate, "finishReason"))

    def _part(self, choice: Choice, time: int, part: Json) -> None:
        if "text" in part:
            text = text_of(part, "text")
            if text and part.get("thought"):
                choice.reasoning.add(time, text)
                self.reply.summarized = True  # Gemini never sends its thoughts themselves
            else:
                choice.content.add(time, text)
        elif call := inner(part, "functionCall", "toolCall"):
            name = text_of(call, "name") or text_of(call, "toolType")
            # Vertex can stream a call's arguments, in parts that have no name.
            key = len(choice.calls) if name else len(choice.calls) - 1
            choice.add_call(time, key, name, call.get("args", call.get("partialArgs")))
        elif code := inner(part, "executableCode"):
            choice.add_call(time, len(choice.calls), "code", text_of(code, "code"))
        elif "inlineData" in part or "fileData" in part:
            self.reply.add_audio(choice, time)
        elif unknown := part.keys() - _NO_OUTPUT:
            self.reply.cannot_read(time, mend(f"the reply has a part of the unknown kind {min(unknown)!r}"))

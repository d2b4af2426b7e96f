"""A request's body into the prompts to count, under a server's rules, with nothing lost in silence.

Every message is rendered each time, since a template may treat a turn differently once another follows.
"""

from collections.abc import Callable

from shards.chat.bodies import Body
from shards.chat.losses import LossFinder
from shards.chat.servers.default import NOTES, Rules
from shards.errors import MALFORMED, TokenError, describe
from shards.inputs import DROPPED, ESTIMATE, Note, Prompt


class Renderer:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._losses = LossFinder(rules.chat)

    def request(self, body: Body) -> list[Prompt]:
        prompts = self._by_api(body)
        if doubt := self.rules.binding.doubt:
            for prompt in prompts:
                if prompt.segments:
                    prompt.notes += (Note(ESTIMATE, doubt),)
        return prompts

    def _by_api(self, body: Body) -> list[Prompt]:
        rules = self.rules
        prompt = body.get("prompt")
        if body.get("previous_response_id") or body.get("conversation"):
            raise TokenError("held_by_server", "the server holds this request's history")
        if body.get("messages") is not None:
            return [self._chat(_converted(rules.from_messages, body) if rules.is_messages(body) else body)]
        if isinstance(prompt, str | list):
            return rules.completions(body)
        if isinstance(prompt, dict):
            raise TokenError("held_by_server", "the server holds this request's prompt template")
        if prompt is None and (body.get("input") or body.get("instructions")):
            return [self._chat(_converted(rules.from_responses, body))]
        raise TokenError("not_kept", "the request has neither messages nor a prompt")

    def _chat(self, body: Body) -> Prompt:
        if type(body["messages"]) is not list or not body["messages"]:
            raise TokenError("invalid_input", "messages must be a list of at least one message")
        try:
            prompt = self.rules.chat(body)
            loss = self._losses.find(body)
        except TokenError:
            raise
        except MALFORMED as error:
            raise TokenError("invalid_input", f"the chat is not well formed ({describe(error)})") from None
        if type(body.get(NOTES)) is tuple:  # JSON cannot make one
            prompt.notes += body[NOTES]
        if loss:
            has_server = self.rules.name != "none"
            culprit = self.rules.name if has_server else "the model's chat format"
            message = f"{culprit} leaves {loss.what} out of the prompt"
            if loss.whole and not has_server:
                raise TokenError(DROPPED, f"{message}; change the request, or count what a server gets with --server")
            prompt.notes += (Note(DROPPED, message),)
        return prompt


def _converted(convert: Callable[[Body], Body], body: Body) -> Body:
    try:
        return convert(body)
    except TokenError:
        raise
    except MALFORMED as error:
        raise TokenError("not_text", f"the request does not map to chat messages ({describe(error)})") from None

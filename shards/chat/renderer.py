"""A request's body into the prompts to count, under a server's rules, with nothing lost in silence."""

from collections.abc import Callable

from shards.chat import bodies
from shards.chat.bodies import Body
from shards.chat.losses import Losses
from shards.chat.model import Model
from shards.chat.servers.default import NOTES, Rules
from shards.chat.servers.table import SERVERS
from shards.errors import TokenError, describe
from shards.inputs import DROPPED, ESTIMATE, Note, Prompt

_MALFORMED = (TypeError, AttributeError, KeyError, IndexError, ValueError)


class Renderer:
    def __init__(self, model: Model, server: str, recognize: bool) -> None:
        self.rules = SERVERS[server](model, recognize)
        self._default = Rules(model, recognize)
        self._losses = Losses(self.rules.chat)
        self._doubts = (Note(ESTIMATE, model.binding.doubt),) if model.binding.doubt else ()

    def request(self, body: Body) -> list[Prompt]:
        rules = self.rules
        api = bodies.api(body)
        if api == "completions":
            prompts = rules.completions(body)
        elif api == "responses":
            prompts = [self._chat(_converted(rules.from_responses, body))]
        else:
            prompts = [self._chat(_converted(rules.from_messages, body) if rules.is_messages(body) else body)]
        for prompt in prompts if self._doubts else ():
            prompt.notes += self._doubts if prompt.segments else ()
        return prompts

    def turn(self, body: Body) -> Prompt:
        return self._default.by_template(body)

    def _chat(self, body: Body) -> Prompt:
        if type(body["messages"]) is not list or not body["messages"]:
            raise TokenError("invalid_input", "messages must be a list of at least one message")
        try:
            prompt = self.rules.chat(body)
            loss = self._losses.find(body)
        except TokenError:
            raise
        except _MALFORMED as error:
            raise TokenError("invalid_input", f"the chat is not well formed ({describe(error)})") from None
        if type(notes := body.get(NOTES)) is tuple:  # JSON cannot make one
            prompt.notes += notes
        if loss and self.rules.version:
            prompt.notes += (Note(DROPPED, f"{self.rules.name} leaves {loss.what} out of the prompt"),)
        elif loss:
            message = f"the model's chat format leaves {loss.what} out of the prompt"
            if loss.whole:
                raise TokenError(DROPPED, f"{message}; change the request, or count what a server gets with --server")
            prompt.notes += (Note(DROPPED, message),)
        return prompt


def _converted(convert: Callable[[Body], Body], body: Body) -> Body:
    try:
        return convert(body)
    except TokenError:
        raise
    except _MALFORMED as error:
        raise TokenError("not_text", f"the request does not map to chat messages ({describe(error)})") from None

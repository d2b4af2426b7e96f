"""The load tester that `tokenlane proxy UPSTREAM -- COMMAND` runs, and the tokenizer that its requests name."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from aggregator.api.run import Run
from aggregator.api.sources import Sources
from aggregator.cli.common import say
from aggregator.drain import run_folder
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Chosen
from aggregator.store import manifest, roster
from aggregator.store.writers import Writer
from shards.errors import BadOption, SetupError

_FORWARDED = signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH  # beside those that stop a proxy
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def check(command: list[str]) -> None:
    if sys.argv[-len(command) - 1] != "--":
        raise BadOption(f"unexpected argument {command[0]!r}; give UPSTREAM and any flags, and the command after --")
    if not shutil.which(command[0]):
        raise BadOption(f"cannot run {command[0]!r}: there is no such program, or it is not executable")


class Tester:
    """It has its own session and gets its signals from this process, so that Ctrl-C reaches it exactly once."""

    def __init__(self, command: list[str], url: str, prefix: str, signals: tuple[int, ...]) -> None:
        """`prefix` is the path that the proxy puts before each request's."""
        environment = psutil.Process().environ()  # as the user gave it, without what this process has set for itself
        environment["TOKENLANE_URL"] = environment["ANTHROPIC_BASE_URL"] = url
        environment["OPENAI_BASE_URL"] = url if prefix.endswith("/v1") else f"{url}/v1"
        self._name = Path(command[0]).name  # its arguments may hold a key
        arguments = [argument.replace("{url}", url) for argument in command]
        self.process = subprocess.Popen(arguments, env=environment, stdout=sys.stderr, start_new_session=True)
        for number in (*signals, *_FORWARDED):
            signal.signal(number, self._forward)

    def _forward(self, number: int, _: object) -> None:
        with suppress(OSError):
            os.killpg(self.process.pid, number)
            if number == signal.SIGINT:
                os.write(2, b"waiting for the command to end\n")  # a handler cannot use `print`

    def notices(self, journals: list[Path]) -> list[Notice]:
        """Keep a failure in the run, with the requests that it may have cut short. With none, return warnings."""
        status = self.process.wait()
        failure = f"{self._name} {f'exited with status {status}' if status > 0 else f'was ended by signal {-status}'}"
        for writer in map(Writer, journals):
            writer.refresh()
            if writer.written:
                if status:
                    writer.origin.failure = failure
                    roster.amend(writer.folder, writer.origin)
                return []
        nothing = Code.NO_REQUESTS(
            why=f"{self._name} sent the proxy no request; give it {{url}} as the server's address"
        )
        return [Code.COMMAND_FAILED(what=failure), nothing] if status else [nothing]


def with_named_tokenizer(sources: Sources, run: Path, options: Chosen) -> Sources:
    """Count a run with the tokenizer of its requests' one model, or else with none. One that the user chose stays."""
    stored = manifest.read(run)
    if stored.tokenizer and not stored.of_requests:
        return sources
    models = [row["model"] for row in Run(sources).query("select distinct model from requests where model is not null")]
    why = f"the requests name {len(models) or 'no'} models"
    if len(models) == 1:
        [model] = models
        try:
            if model != stored.counted_with().name:
                sources = _recounted(run, options, model)
            say(f"counting with the tokenizer of {model}, the model of the requests")
            return sources
        except SetupError as error:
            why = str(error)
    say(
        f"using the server's counts ({why}). To count exactly, name the model's tokenizer with -t. "
        "For a run that is kept already: tokenlane drain RUN -t TOKENIZER --recount"
    )
    if stored.tokenizer:
        run_folder.recount(run, options | {"tokenizer": None, "counts": "server"})
    return Sources([run], options)


def _recounted(run: Path, options: Chosen, model: str) -> Sources:
    if not _HUB_ID.fullmatch(model) or os.path.exists(model):
        raise BadOption(f"the model {model!r} is not a Hub id")
    folder = run_folder.recount(run, options | {"tokenizer": model})
    manifest.write(run, replace(folder.manifest, of_requests=True), True)
    return Sources([run], options, loaded=folder.loaded)

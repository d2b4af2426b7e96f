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

from aggregator.api.run import Run
from aggregator.api.sources import Sources
from aggregator.cli.common import say
from aggregator.drain import run_folder
from aggregator.model.codes import Code, Notice
from aggregator.model.options import Chosen
from shards.errors import BadOption, SetupError

_FORWARDED = signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH  # beside those that stop a proxy
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def check(command: list[str]) -> None:
    if sys.argv[-len(command) - 1] != "--":
        raise BadOption(f"unexpected argument {command[0]!r}; to run a command, put it last, after --")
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
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def notices(self) -> list[Notice]:
        """Wait for it to end, and return a warning if it failed."""
        status = self.process.wait()
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return [Code.COMMAND_FAILED(command=self._name, how=how)] if status else []


def with_named_tokenizer(sources: Sources, run: Path, options: Chosen) -> Sources:
    """Count a run with the tokenizer of its requests' one model, or else with none. One that the user chose stays."""
    models = [row["model"] for row in Run(sources).query("select distinct model from requests where model is not null")]
    folder = sources.sources[0].folder
    current = folder.manifest.counted_with().name
    if current and (current not in models or not folder.manifest.keep_text):
        return sources
    if models == [current]:
        say(f"counting with the tokenizer of {current}, the model of the requests")
        return sources
    why = f"the requests name {len(models)} models" if models else "the requests name no model"
    if len(models) == 1:
        [model] = models
        why = f"the model {model!r} is not a Hub id"
        if _HUB_ID.fullmatch(model) and not os.path.exists(model):
            try:
                loaded = run_folder.recount(run, options | {"tokenizer": model}).loaded
                say(f"counting with the tokenizer of {model}, the model of the requests; -t names another")
                return Sources([run], options, loaded=loaded)
            except SetupError as error:
                why = str(error)
    say(f"using the server's counts ({why}). To count exactly, name the model's tokenizer with -t")
    if current:
        run_folder.recount(run, options | {"tokenizer": None, "counts": "server"})
    return Sources([run], options)

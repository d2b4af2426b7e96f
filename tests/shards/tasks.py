"""What the pool's tests run in shards."""

import logging
import os
import signal
import threading
import time
import warnings

from shards.pool import cores
from tokenlane import SetupError


def refuse(reason):
    raise SetupError(reason)


def echo(state, argument):
    return state, argument


def where(*_):
    return cores.allowed(), os.environ["RAYON_NUM_THREADS"], os.environ["FASTOKENS_BPE_THREADS"]


def divide(_, number):
    return 1 / number


def send_itself(_, number):
    os.kill(os.getpid(), number)


def spin(_, flag):
    if flag:
        open(flag, "w").close()
    sum(range(1 << 62))  # never returns to the interpreter, so no handler or thread of its own could end it


def stop_in_mid_reply(_, size):
    threading.Thread(target=lambda: time.sleep(0.5) or send_itself(None, signal.SIGSTOP)).start()
    return bytes(size)


def chatter(*_):
    print("printed", flush=True)
    warnings.warn("warned", stacklevel=1)
    logging.getLogger("model").debug("too fine")
    logging.getLogger("model").warning("a %s", threading.Lock(), exc_info=KeyError("cause"))

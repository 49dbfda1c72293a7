"""Making a fork of the learner fit to be a server: it keeps the modules, and drops the rest."""

import gc
import os
import signal
import sys

from envloom.server import exiting
from envloom.shared.protocol.launch import IGNORED_SIGNALS, Launch, server_environment


def disown_learner(launch: Launch) -> None:
    gc.freeze()  # collecting the learner's garbage here would run its finalizers twice
    os.setpgid(0, 0)  # Ctrl-C is for the learner alone
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if number in IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        elif callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if launch.prints_to_stderr:
        os.dup2(2, 1)
    exiting.disown_inherited()
    exiting.forget_handlers()
    os.environ.update(server_environment())
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its OpenMP would wait for the learner's threads

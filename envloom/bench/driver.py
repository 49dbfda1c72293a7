"""A process per contestant, so that no library's imports, threads or crashes touch another's."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar, cast

import cloudpickle

from envloom.bench.timing import ContestantFailed, Play
from envloom.shared.text import clip

#: Builds a contestant, in its driver process.
Build = Callable[[], AbstractContextManager[Play]]

_Result = TypeVar("_Result")

_REPLY_SECONDS = 600.0
_CLOSE_SECONDS = 10.0

# envloom gives each worker one math thread. The limit and the peers get the same advantage.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Driver(AbstractContextManager["Driver"]):
    """Starts building a contestant at once, and times it on request.

    With ``checkout``, the process and its servers run the envloom in that folder.
    """

    def __init__(self, build: Build, checkout: Path | None = None) -> None:
        first = [str(checkout.resolve())] if checkout else []
        search = {"PYTHONPATH": first[0]} if first else {}
        job = cloudpickle.dumps(build)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**_ONE_THREAD, **os.environ, **search},
                cwd=checkout,
                start_new_session=True,
            )
        self._pipe = Connection(ours.detach())
        self._built = False
        self._failure: str | None = None
        self._send(([os.path.abspath(entry) for entry in first + sys.path], job))

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_built(self) -> None:
        if self._failure is not None:
            raise ContestantFailed(self._failure)
        if not self._built:
            self._receive()
            self._built = True

    def play(self, seconds: float) -> float:
        self.wait_built()
        self._send(seconds)
        return self._receive()

    def close(self) -> None:
        """Let the contestant close itself, then end whatever is left of its process group."""
        if self._pipe.closed:
            return
        try:
            if self._built and self._failure is None:
                self._send(None)
                self._pipe.poll(_CLOSE_SECONDS)
        finally:
            # The leader is reaped only afterwards, so the group's id cannot have been reused.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self._pipe.close()
            self._log.close()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # The next `_receive` says why it is gone.
            self._pipe.send(message)

    def _receive(self) -> float:
        try:
            if self._pipe.poll(_REPLY_SECONDS):
                self._failure, value = self._pipe.recv()
            else:
                self._failure = f"no answer in {_REPLY_SECONDS:.0f} s"
        except (EOFError, ConnectionError):
            self._failure = "its process died"
        if self._failure is None:
            return value
        self._log.seek(0)
        output = clip(self._log.read().decode(errors="replace").strip(), 4000)
        if output:
            self._failure += f"\nIts output:\n{output}"
        self.close()
        raise ContestantFailed(self._failure)


def wait_built(drivers: Iterable[Driver]) -> None:
    """Wait until none is busy building. One that failed raises again when asked to play."""
    for driver in drivers:
        with suppress(ContestantFailed):
            driver.wait_built()


def in_fresh_process(work: Callable[[], _Result]) -> _Result:
    """Returns what ``work`` does, from a process that nothing imported or allocated here is in."""
    with Driver(lambda: nullcontext(cast(Play, lambda _: work()))) as driver:
        return cast(_Result, driver.play(0))


def _serve(pipe: Connection) -> None:
    os.set_inheritable(pipe.fileno(), False)
    # A forked worker's copy of the socket would hide this process's death.
    os.register_at_fork(after_in_child=pipe.close)
    try:
        path, job = pipe.recv()
        sys.path[:] = [*path, os.getcwd()]
        with pickle.loads(job)() as play:
            pipe.send((None, 0.0))
            while (seconds := pipe.recv()) is not None:
                pipe.send((None, play(seconds)))
    except Exception as error:
        summary = traceback.format_exception_only(error)
        pipe.send(("".join(summary).strip(), None))
    finally:
        # The harness may have been killed, and then nobody else would end the workers.
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

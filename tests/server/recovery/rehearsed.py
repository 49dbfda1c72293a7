"""Rehearses one piece of work after another in a folder, and prints what came of each."""

# ruff: noqa: SIM115

import contextlib
import ctypes
import fcntl
import json
import mmap
import os
import random
import select
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from envloom.server.recovery.rehearsal import rehearse
from envloom.shared.system import seccomp

os.chdir(sys.argv[1])
database = sqlite3.connect("open.db", isolation_level=None)
database.executescript("create table t(x); insert into t values (7)")
mapped, anonymous = np.memmap("mapped", mode="w+", shape=8), mmap.mmap(-1, 8)
updated, log, (ours, theirs), (taken, given) = (
    open("updated", "w+b", 0),
    open("log", "w"),
    socket.socketpair(),
    os.pipe(),
)
os.write(given, b"x"), os.mkfifo("fifo"), np.save("array", np.arange(3))
Path("kept").write_text("abcd")
(reader := open("kept", "rb", 0)).read(2)
expected_draw = (random.seed(1), random.Random(1).random())[1]


def swallowed_error(_):
    with contextlib.suppress(OSError):
        updated.write(b"x")


def logs(_):
    print("a line", flush=True), print("a line", file=log, flush=True)
    Path("kept").write_text("another")


def reading(_):
    rows = database.execute("select x from t").fetchall()
    assert rows == sqlite3.connect("open.db").execute("select x from t").fetchall()
    return reader.read().decode(), np.load("array.npy").tolist(), rows


def temporary_files(_):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a").write_text("kept")
        return Path(folder, "a").rename(Path(folder, "b")).read_text()


def own_thread(_):
    with ThreadPoolExecutor() as threads:
        return threads.submit(int, "1").result()


def constructor(rehearsal):
    with rehearsal.building():
        os.makedirs("run/logs")
        field = np.memmap("mapped", mode="w+", shape=8)
        Path("run/logs/level").write_text("new")
    field[0] = 3
    return int(field[0]), Path("run/logs/level").read_text()


WORK = {
    **{x.__name__: x for x in (swallowed_error, logs, reading, temporary_files, constructor)},
    "own_thread": own_thread,
    "open_database": lambda _: database.execute("insert into t values (1)"),
    "new_database": lambda _: sqlite3.connect("new.db").execute("create table t(x)"),
    "memmap": lambda _: mapped.fill(1),
    "anonymous_mapping": lambda _: anonymous.write(b"x"),
    "file_from_c": lambda _: ctypes.CDLL(None).fopen(b"kept", b"w"),
    "new_file": lambda _: Path("new").write_text("x"),
    "socket_send": lambda _: ours.send(b"x"),
    "pipe_read": lambda _: os.read(taken, 1),
    "fifo": lambda _: os.open("fifo", os.O_RDONLY | os.O_NONBLOCK),
    "child": lambda _: subprocess.call(["touch", "child"]),
    "folder": lambda _: os.mkdir("folder"),
    "rename": lambda _: os.rename("kept", "gone"),
    "removal": lambda _: os.remove("kept"),
    "lock": lambda _: fcntl.flock(updated, fcntl.LOCK_EX),
    "signal_to_parent": lambda _: os.kill(os.getppid(), signal.SIGUSR1),
    "log_without_logs": lambda _: Path("kept").write_text("x"),
    "hang": lambda _: threading.Event().wait(),
    "crash": lambda _: ctypes.string_at(8),
    "exception": lambda _: 1 / 0,
    "existing_folder": lambda _: os.makedirs(os.getcwd(), exist_ok=True),
    "lasting_thread": lambda _: threading.Thread(
        target=threading.Event().wait, name="lasting"
    ).start(),
    "global_generator": lambda _: random.random() == expected_draw,
    "with_a_thread": int,
    "without_libseccomp": int,
}


def world():
    files = {x: x.is_file() and x.read_bytes() for x in Path().iterdir()}
    return files, anonymous[:], reader.tell(), select.select([theirs, taken], [], [], 0)


found, before = {}, world()
for name, work in WORK.items():
    if name == "with_a_thread":
        threading.Thread(target=threading.Event().wait, name="sender", daemon=True).start()
    if name == "without_libseccomp":
        seccomp.lacking.cache_clear()
        seccomp._library = lambda: ctypes.CDLL("libseccomp.so.missing")
    outcome = rehearse(
        lambda rehearsal, work=work: [work(rehearsal)],
        beat=np.zeros(1, np.uint64).data,
        seconds=0.3 if name == "hang" else 30,
        logs=name not in ("log_without_logs", "constructor"),
    )
    found[name] = {"why": outcome.why, "results": outcome.results, "untouched": world() == before}
print(json.dumps(found))

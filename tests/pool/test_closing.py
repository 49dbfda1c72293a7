"""A clean close ends a worker as an interpreter's exit would."""

import atexit
import gzip
import os
import signal
import tempfile
import textwrap
import threading
import time
import weakref

import pytest

import envloom
from tests.support.acting import Acting


@pytest.mark.parametrize("method", ["template", "spawn", "fork"])
def test_everything_is_finished_once_even_by_a_standby(tmp_path, method):
    def note(what):
        with open(tmp_path / "notes", "a") as file:
            print(what, file=file)

    class Untidy(Acting):
        def __init__(self):
            super().__init__(lambda env, action: print(env.steps, file=env.log))
            self.log = open(tmp_path / "log", "a")  # noqa: SIM115
            self.packed = gzip.open(tmp_path / "packed", "wt")  # noqa: SIM115
            self.packed.write("whole")
            self.folder = tempfile.TemporaryDirectory(dir=tmp_path)
            atexit.register(note, "handler")
            weakref.finalize(self, note, "finalizer")

        def close(self):
            note("close")
            threading.Timer(0.05, note, ["thread"]).start()

        def __del__(self):
            note("del")

    with envloom.make(Untidy, 1, start_method=method) as pool:
        pool.reset()
        pool.step([0])
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        assert pool.step([0]).valid.all()
    notes = (tmp_path / "notes").read_text().split()
    assert sorted(notes) == ["close", "del", "finalizer", "handler", "thread"]
    assert (tmp_path / "log").read_text() == "1\n2\n"
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"whole"
    assert not any(path.is_dir() for path in tmp_path.iterdir())


def test_what_an_import_opened_is_finished_too(tmp_path, monkeypatch):
    source = f"""
        import atexit, tempfile
        from tests.support.acting import Acting
        LOG = open({str(tmp_path / "log")!r}, "a")
        FOLDER = tempfile.TemporaryDirectory(prefix="scratch", dir={str(tmp_path)!r})
        print("header", file=LOG)
        atexit.register(print, "handler", file=LOG)
        def build():
            return Acting(lambda env, action: print("row", file=LOG))
    """
    (tmp_path / "opening.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    with envloom.make("opening:build", 2, num_workers=2) as pool:
        pool.reset()
        pool.step([0, 0])
        assert list(tmp_path.glob("scratch*"))
    lines = (tmp_path / "log").read_text().split()
    assert sorted(lines) == ["handler", "handler", "header", "row", "row"]
    assert not list(tmp_path.glob("scratch*"))


def test_each_env_has_close_timeout_and_an_overrun_is_told(tmp_path, capfd):
    class Slow(Acting):
        def close(self):
            time.sleep(self.seconds)
            (tmp_path / self.name).touch()

    kwargs = [{"name": name, "seconds": x} for name, x in (("a", 0.6), ("b", 0.6), ("c", 600))]
    envloom.make(Slow, 3, num_workers=1, env_kwargs=kwargs, close_timeout=1).close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    told = capfd.readouterr().err
    assert "close_timeout (1 s)" in told and "in close" in told


def test_a_thread_that_never_ends_does_not_cost_the_exit_handlers(tmp_path, capfd):
    def build():
        threading.Thread(target=threading.Event().wait, name="endless").start()
        atexit.register((tmp_path / "handled").touch)
        return Acting()

    envloom.make(build, 1, close_timeout=0.5).close()
    assert (tmp_path / "handled").exists() and "'endless' did not end" in capfd.readouterr().err

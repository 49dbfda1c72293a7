"""Under the shell's limits, and on a Python that lacks Linux's calls, a pool works or says why."""

import errno
import os
import re

import pytest

from envloom.shared import limits, system
from tests.support import ROOT, run_python

# It prints the status of each row, the panics' messages, or the error that refused the pool.
LEARNER = """
    import resource, envloom, numpy as np
    from tests.support.probes import Counter

    resource.setrlimit(resource.RLIMIT_{limit}, ({soft}, {hard}))
    ballast = bytes({ballast})
    try:
        with envloom.make(lambda: Counter(label=len(ballast)), **{options}) as pool:
            pool.reset()
            pool.call("evaluate", lambda env: env.step_info.update(frame=bytes({info})))
            batch = pool.step(np.zeros(pool.num_envs, int))
            print([len(info.get("frame", "")) for info in batch.infos], batch.valid.all())
            print(*(panic.message for panic in pool.panics()))
    except envloom.EnvloomError as error:
        print(repr(error))
"""


def under(limit, soft, hard=None, *, info=0, ballast=0, **options):
    code = LEARNER.format(
        limit=limit, soft=soft, hard=hard or soft, info=info, ballast=ballast, options=options
    )
    ran = run_python(code, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.mark.parametrize("workers", [1, 6])
def test_too_few_open_files_are_refused_and_the_number_that_is_asked_for_suffices(workers):
    refusal = under("NOFILE", 24, num_envs=workers, num_workers=workers)
    assert "StartError" in refusal and "`ulimit -n` allows 24" in refusal
    needed = int(refusal.split("needs ")[1].split()[0])
    assert f"{[0] * workers} True" in under("NOFILE", needed, num_envs=workers, num_workers=workers)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOSPC])
def test_a_start_that_the_system_has_no_room_for_names_a_cure(code):
    error = OSError(code, os.strerror(code))
    assert re.search("raise|Raise|Make room|fewer", limits.describe(error).removeprefix(str(error)))


def test_a_server_raises_a_low_soft_limit_on_open_files():
    assert "[0, 0, 0, 0] True" in under("NOFILE", 36, 256, num_envs=4, num_workers=4)


def test_long_infos_arrive_under_a_limit_on_file_size():
    shown = under("FSIZE", 1 << 30, info=1_000_000, num_envs=3, num_workers=3)
    assert f"{[1_000_000] * 3} True" in shown


@pytest.mark.parametrize(
    "excess", [{"info": 6_000_000}, {"ballast": 6_000_000}, {"journal_size": 1_000_000}]
)
def test_what_passes_the_limit_on_file_size_names_it(excess):
    assert "`ulimit -f`" in under("FSIZE", 4 << 20, num_envs=2, num_workers=1, **excess)


@pytest.mark.skipif(not system.LINUX, reason="the portable way has no standbys")
def test_a_python_without_memfd_and_pidfd_loses_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "for name in ('memfd_create', 'pidfd_open', 'pidfd_send_signal'):\n"
        "    vars(os).pop(name, None), vars(signal).pop(name, None)\n"
    )
    code = """
        import os, subprocess, envloom
        from envloom.shared import system

        assert not hasattr(os, "memfd_create")
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            system.signal_watched(system.watch_process(child.pid), 9)
        assert child.returncode == -9
        assert system.descriptor_name(system.scratch_file("x")).startswith("/memfd:x")
        with envloom.make("CartPole-v1", 2, num_workers=1) as pool:
            pool.reset()
            os.kill(pool.worker_pids[0], 9)
            assert pool.step([0, 1]).valid.all()
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    ran = run_python(code, env={**os.environ, "PYTHONPATH": path})
    assert ran.returncode == 0, ran.stderr

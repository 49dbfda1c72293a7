"""What differs on the portable way. `.ci/pythons portable` runs all the core tests on it."""

import os

from tests.support import ROOT, run_python


def run_portably(code):
    ran = run_python(code, cwd=ROOT, env={**os.environ, "ENVLOOM_PORTABLE": "1"})
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_an_episode_outlives_its_worker_and_template_and_no_orphan_steps_on():
    run_portably("""
        import os, signal, psutil, envloom
        from tests.support import alive, descendants, wait_until
        from tests.support.probes import Counter

        with envloom.make(Counter, 2, num_workers=1, repeatable=True) as pool:
            pool.reset()
            assert len(descendants(pool.server_pid)) == 2  # no standby
            for step, victim in enumerate(["worker", "template"], 1):
                (worker,) = pool.worker_pids
                os.kill(worker, signal.SIGSTOP)  # so that it cannot see to its own end
                os.kill(worker if victim == "worker" else psutil.Process(worker).ppid(), 9)
                batch = pool.step([3, 4])
                assert batch.valid.all() and batch.obs.tolist() == [[step, 3], [step, 4]]
                wait_until(lambda: not alive(worker))  # a signal takes a moment to end it
    """)


def test_workers_end_when_the_rest_of_the_server_is_killed_at_once():
    run_portably("""
        import os, signal, psutil, pytest, envloom
        from tests.support import alive, wait_until

        with envloom.make("CartPole-v1", 1) as pool:
            pool.reset()
            (worker,) = pool.worker_pids
            others = pool.server_pid, psutil.Process(worker).ppid()
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in others:
                    os.kill(pid, number)
            wait_until(lambda: not alive(worker))
            with pytest.raises(envloom.ServerGone):
                pool.step([0])
    """)


def test_pinning_is_refused():
    run_portably("""
        import envloom, pytest

        with pytest.raises(ValueError, match="only Linux can pin"):
            envloom.make("CartPole-v1", 1, pin=True)
    """)

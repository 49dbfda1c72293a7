import contextlib
import os
import re
import signal
import socket
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import envloom
from envloom.server.coordinator import metrics
from envloom.shared.protocol.endpoints import runtime_folder
from tests.support import ROOT, alive, run_cli, serving, wait_until
from tests.support.watched import CRASH, ENV, NEW_BUG, PASS, RAISE, WIN, frozen


def exporting(*arguments, env=ENV, port=0):
    return serving(env, "-n", 2, "-w", 1, "--metrics-port", port, *arguments)


def port_of(server):
    return int(re.search(r"http://127\.0\.0\.1:(\d+)/metrics", server.log)[1])


def scrape(server, query=""):
    """Each sample's value, by its name and its labels' values."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port_of(server)}/metrics{query}", timeout=60) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {
        (sample.name.removeprefix("envloom_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def child(server, role):
    children = psutil.Process(server.pid).children()
    (found,) = (x for x in children if f"envloom {role} [test]" in " ".join(x.cmdline()))
    return found


def test_metrics_count_what_the_pool_did_and_listen_on_loopback_only():
    with exporting() as server, envloom.connect("test") as pool:
        pool.reset()
        for actions in ([WIN, PASS], [WIN, RAISE], [CRASH, PASS]):
            pool.step(actions)
        found, stats = scrape(server), pool.stats()
        chosen = scrape(server, "?name[]=envloom_up&name[]=envloom_restarts_total")
        assert chosen == {("up",): 1, ("restarts_total",): 1}
        raised = pool.panics()[0].signature
        sockets = child(server, "metrics").net_connections()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    expected = {
        ("up",): 1,
        ("envs",): 2,
        ("learners",): 1,
        ("env_steps_total",): 6,
        ("episodes_total",): stats["episodes"],
        ("episode_returns",): 10,
        ("recent_return",): 5,
        ("task_recent_return", stats["env"]): 5,
        ("restarts_total",): 1,
        ("learner_env_steps_total", "0-1", str(os.getpid())): 6,
        ("learner_recent_return", "0-1", str(os.getpid())): 5,
        ("panics_total", "PANIC"): 1,
        ("panics_total", "CRASH"): 1,
        ("panics_total", "TIMEOUT"): 0,
        ("signature_panics_total", raised, "PANIC"): 1,
        ("worker_step_seconds", "50", "0"): stats["workers"][0]["step_seconds"]["p50"],
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert "owned" not in str(found)
    manual = (ROOT / "docs/operations.md").read_text()
    assert [name for name, *_ in found if f"`envloom_{name}" not in manual] == []


def test_labels_are_text_and_their_number_is_bounded(tmp_path, monkeypatch):
    name = 'odd"} 1\\n{x="'
    (tmp_path / "odd.py").write_text(
        f"from tests.support.watched import Obedient\nglobals()[{name!r}] = Obedient"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with exporting("--fault-budget", "none", env=f"odd:{name}") as server:
        with envloom.connect("test") as pool:
            pool.reset()
            for _ in range(30):
                pool.step([NEW_BUG, NEW_BUG])
        found = scrape(server)
    assert [key[1] for key in found if key[0] == "info"] == [f"odd:{name}"]
    assert sum(key[0] == "signature_panics_total" for key in found) == metrics.MAX_SIGNATURES
    assert found["panics_total", "PANIC"] == 60


def test_stalled_scrapers_hold_up_neither_the_pool_nor_another_scraper():
    with exporting() as server, envloom.connect("test") as pool, contextlib.ExitStack() as stack:
        pool.reset()
        exporter = wait_until(lambda: scrape(server)["up",]) and child(server, "metrics")
        descriptors = psutil.Process(server.pid).num_fds()
        for _ in range(metrics.MAX_SCRAPERS + 8):
            stalled = socket.create_connection(("127.0.0.1", port_of(server)))
            stack.enter_context(stalled).sendall(b"GET /metr")
        wait_until(lambda: exporter.num_threads() == metrics.MAX_SCRAPERS + 1)
        assert psutil.Process(server.pid).num_fds() <= descriptors
        assert pool.step([CRASH, PASS]).valid.tolist() == [False, True]
        assert scrape(server)["restarts_total",] == 1


def test_a_frozen_coordinator_is_down_until_it_thaws():
    with exporting() as server:
        with frozen(server.pid):
            assert scrape(server) == {("up",): 0}
        wait_until(lambda: scrape(server)["up",] == 1)


def test_metrics_outlive_the_template():
    with exporting() as server, envloom.connect("test") as pool:
        pool.reset()
        workers = pool.worker_pids
        child(server, "template").kill()
        wait_until(lambda: pool.worker_pids != workers)
        pool.step([PASS, PASS])
        assert scrape(server)["env_steps_total",] == 2


def test_the_port_is_free_again_however_the_server_ends():
    port = 0
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        with exporting(port=port) as server:
            assert scrape(server)["up",] == 1
            port, exporter = port_of(server), child(server, "metrics").pid
            server.send_signal(number)
            server.wait(30)
            wait_until(lambda pid=exporter: not alive(pid))


def test_a_busy_port_is_an_error_at_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_cli("serve", "CartPole-v1", "--metrics-port", port)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert f"cannot serve metrics on 127.0.0.1:{port}" in result.stderr
    assert not list(runtime_folder().iterdir())


def test_an_empty_host_does_not_mean_every_interface():
    result = run_cli("serve", "CartPole-v1", "--metrics-port", 0, "--metrics-host", "")
    assert result.returncode != 0 and "expected an address" in result.stderr


def test_a_missing_extra_names_its_install_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['prometheus_client'] = None"
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = run_cli("serve", "CartPole-v1", "--metrics-port", 0, env=env)
    assert result.returncode != 0 and "pip install 'envloom[metrics]'" in result.stderr


def test_each_seat_of_a_game_has_its_return_here_and_in_top():
    with exporting(env="envloom/Leduc-v0") as server, envloom.connect("test") as pool:
        first = pool.evaluate(lambda batch, rng: batch.masks.argmax(axis=1), 4).mean
        found, ran = scrape(server), run_cli("top", "test", "--interval", 0.05)
    assert found["seat_mean_return", "0"] == -found["seat_recent_return", "1"] == first != 0
    assert f"mean return {first:.2f} / {-first:.2f}" in ran.stdout, ran.stderr

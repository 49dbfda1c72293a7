import json
import os
from datetime import datetime

import numpy as np
import psutil

import envloom
from tests.support import ROOT, descendants, run_cli, serving, wait_until
from tests.support.watched import ENV, HOSTILE, PASS, RAISE, assert_inert


def whole_log(server):
    server.terminate()
    return server.log + server.stderr.read()


def strict_records(log):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in log.splitlines()]


def test_a_json_log_has_one_object_per_line_with_the_panic_as_data():
    with serving(ENV, "-n", 2, "-w", 1, "--log-format", "json") as server:
        with envloom.connect("test") as pool:
            pool.reset()
            pool.step([PASS, RAISE])
            (panic,) = pool.panics()
        log = whole_log(server)
    assert_inert(log)
    records = strict_records(log)
    assert all(datetime.fromisoformat(x["time"]).tzinfo and x["pid"] == server.pid for x in records)
    assert f"learner {os.getpid()} leased" in records[1]["message"]
    assert records[-1]["message"] == "stopping"
    (warning,) = (record for record in records if record["level"] == "WARNING")
    assert warning["panic"]["message"] == f"RuntimeError: {HOSTILE}"
    assert (warning["panic"]["env_id"], warning["panic"]["signature"]) == (1, panic.signature)


def test_a_json_log_stays_json_when_an_action_is_nan():
    with serving("Pendulum-v1", "-n", 1, "--log-format", "json") as server:
        with envloom.connect("test") as pool:
            pool.reset()
            pool.step(np.full((1, 1), np.nan, np.float32))
        records = strict_records(whole_log(server))
    assert [x["panic"]["last_action"] for x in records if "panic" in x] == [["nan"]]


def test_a_failed_start_is_a_json_record_too():
    result = run_cli("serve", "Nowhere-v0", "--log-format", "json", cwd=ROOT)
    (record,) = strict_records(result.stderr)
    assert result.returncode == 2
    assert record["level"] == "ERROR" and "Nowhere-v0" in record["message"]


def test_a_text_log_tells_a_bug_once_and_no_message_can_forge_a_record():
    with serving(ENV, "-n", 2, "-w", 1, "--fault-budget", "none") as server:
        with envloom.connect("test") as pool:
            pool.reset()
            for _ in range(60):
                pool.step([RAISE, RAISE])
        log = whole_log(server)
    assert_inert(log)
    assert log.count("Traceback") == 1 and "has now fired 100 times" in log
    assert "\n  forged" in log and "\nforged" not in log


def test_processes_have_telling_titles():
    with serving(ENV, "-n", 5, "-w", 2, "--metrics-port", 0, name="titled") as server:
        expected = {
            *(f"envloom {role} [titled]" for role in ("coordinator", "metrics", "template")),
            *(f"envloom {role} 0 [titled] envs 0-2" for role in ("worker", "standby")),
            *(f"envloom {role} 1 [titled] envs 3-4" for role in ("worker", "standby")),
        }

        def titles():
            processes = map(psutil.Process, [server.pid, *descendants(server.pid)])
            return {" ".join(each.cmdline()).strip() for each in processes}

        wait_until(lambda: len(titles()) == len(expected))
        assert titles() == expected


def test_the_manual_lists_every_key_of_stats():
    with envloom.make(ENV, 1) as pool:
        pool.reset()
        pool.step([RAISE])
        stats = pool.stats()
    manual = (ROOT / "docs/operations.md").read_text()
    keys = [*stats, *stats["workers"][0], *stats["signatures"][0]]
    assert [key for key in keys if f"`{key}`" not in manual] == []

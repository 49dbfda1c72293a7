import json
import socket

import pytest

import envloom
from envloom.shared.protocol.endpoints import Listener, runtime_folder
from tests.support import run_cli, serving
from tests.support.watched import ENV, PASS, RAISE, frozen, invoke


def listed(*arguments):
    result = invoke("status", "--json", *arguments)
    return result.exit_code, {server["name"]: server for server in json.loads(result.stdout)}


def test_with_no_server_the_health_check_fails():
    result = invoke("status")
    assert result.exit_code == 1 and "No server is running" in result.stdout
    assert listed() == (1, {})
    code, found = listed("absent")
    assert (code, found["absent"]["state"]) == (1, "missing")


def test_named_and_private_servers_are_listed_with_their_counts():
    with serving(ENV, "-n", 2, "-w", 1) as server, envloom.make(ENV, 3, num_workers=1) as pool:
        pool.reset()
        pool.step([PASS, RAISE, PASS])
        private = f"private-{pool.server_pid}"
        code, found = listed()
        assert code == 0 and found.keys() == {"test", private}
        assert (found["test"]["pid"], found["test"]["private"]) == (server.pid, False)
        assert [found[private][key] for key in ("private", "env_steps", "panics")] == [True, 3, 1]

        rows = [line.split() for line in invoke("status").stdout.splitlines()]
        assert rows[2][:9] == ["test", "ok", str(server.pid), ENV, "2", "1", "0", "0", "0"]
        assert str(pool.panics()[0].report_path) in invoke("status", private).stdout
        misspelt = invoke("status", "tset")
        assert misspelt.exit_code == 1 and "'test'" in misspelt.stdout


def test_a_frozen_server_times_out_and_keeps_its_socket_and_a_dead_one_loses_it():
    with serving(ENV, "-n", 1) as server:
        with frozen(server.pid):
            code, found = listed("--timeout", 0.2)
        assert (code, found["test"]["state"], found["test"]["pid"]) == (1, "silent", server.pid)
        assert listed("--timeout", 60)[0] == 0

        server.kill()
        server.wait()
        result = invoke("status")
        assert result.exit_code == 1 and "'test' has died" in result.stdout
        assert not list(runtime_folder().iterdir())


def test_only_a_dead_servers_files_are_removed():
    folder = runtime_folder()
    (folder / "notes.sock").write_text("not a socket")
    (folder / "notes.lock").touch()
    (folder / "not a name.sock").touch()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(folder / "other.sock"))
    before = set(folder.iterdir())
    code, found = listed()
    assert code == 1 and {name: x["state"] for name, x in found.items()} == {
        "notes": "unreachable",
        "other": "unreachable",
    }
    assert set(folder.iterdir()) == before


def test_a_socket_that_refuses_stays_while_its_server_holds_the_name():
    listener = Listener("starting")
    try:
        listener.socket.close()  # and run the command apart: a lock never stops its own process
        assert json.loads(run_cli("status", "--json").stdout)[0]["state"] == "unreachable"
        assert (runtime_folder() / "starting.sock").exists()
    finally:
        listener.close()


@pytest.mark.parametrize(
    "arguments",
    [("status", "../x"), ("stop", ""), ("top", "a b"), ("status", "--timeout", "nan"),
     ("stop", "x", "--timeout", "inf"), ("top", "--interval", "0")],
)  # fmt: skip
def test_bad_names_and_times_are_refused(arguments):
    result = invoke(*arguments)
    assert result.exit_code == 2 and "expected" in result.stderr

"""Another user gets nothing from a pool, and an env's words cannot drive a terminal."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import envloom
from envloom.shared.protocol.endpoints import runtime_folder
from tests.support import ROOT, cli_command, descendants, run_python, serving, wait_until
from tests.support.watched import ENV, PASS, RAISE, assert_inert, invoke

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a second user")

# It imports first, since the second user may have no right to read this Python.
VISITOR = """
    import json, os, socket
    import envloom
    from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel
    from envloom.shared.protocol.messages import Hello
    connect = envloom.connect
    if {uid}:
        os.setgroups([]), os.setgid({uid}), os.setuid({uid})

    def greet():
        line = socket.socket(socket.AF_UNIX)
        line.connect({socket!r})
        channel = Channel(line)
        channel.send(Hello(PROTOCOL_VERSION))
        answer = channel.receive(60)
        return f"{{getattr(answer, 'message', 'welcome')}}, {{len(answer.fds)}} descriptors"

    def outcome(attempt, *arguments):
        try:
            return attempt(*arguments) or "allowed"
        except (OSError, envloom.EnvloomError) as error:
            return type(error).__name__

    print(json.dumps(dict(
        connect=outcome(lambda: connect("test").close()),
        greet=outcome(greet),
        read=sorted({{outcome(lambda: open(path, "rb").close()) for path in {paths!r}}}),
    )))
"""


def visit(uid, paths=()):
    address = str(runtime_folder() / "test.sock")
    result = run_python(VISITOR.format(uid=uid, socket=address, paths=list(map(str, paths))))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def segments(pids):
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    return [link for link in links if os.readlink(link).startswith(("/dev/shm/", "/memfd:"))]


@pytest.fixture
def exposed():
    """A pool with a report, where only envloom's own modes protect anything."""
    folder = runtime_folder().parent
    folder.chmod(0o755)
    (folder / "reports").mkdir()
    (folder / "reports").chmod(0o755)
    umask = os.umask(0)
    try:
        with serving(ENV, "-n", 2, "-w", 1, "--report-dir", folder / "reports") as server:
            with envloom.connect("test") as pool:
                pool.reset()
                pool.step([RAISE, PASS])
                report = pool.panics()[0].report_path
                # A fault renews the standby, and the old one's files go: let that be over.
                pool.step([PASS, PASS]), pool.step([PASS, PASS])
                wait_until(lambda: len(descendants(server.pid)) == 3)
            yield server, report
    finally:
        os.umask(umask)


def test_files_are_for_their_owner_alone_and_segments_have_no_name(exposed):
    server, report = exposed
    held = segments([server.pid])
    assert len(held) >= 3 and all(link.stat().st_nlink == 0 for link in held)
    for path in (runtime_folder(), report, *held):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


@as_root
def test_another_user_can_neither_attach_nor_read_buffers_or_reports(exposed):
    server, report = exposed
    paths = [report, *segments([server.pid, *descendants(server.pid)])]
    assert visit(0, paths) == {
        "connect": "allowed", "greet": "welcome, 1 descriptors", "read": ["allowed"],
    }  # fmt: skip
    assert visit(NOBODY, paths) == {
        "connect": "Refused", "greet": "PermissionError", "read": ["PermissionError"],
    }  # fmt: skip


@as_root
def test_the_server_itself_refuses_another_user_if_its_folder_is_opened_up(exposed):
    runtime_folder().chmod(0o777)
    assert visit(NOBODY)["greet"] == "PermissionError"
    (runtime_folder() / "test.sock").chmod(0o777)
    assert visit(NOBODY)["greet"] == "this server belongs to another user, 0 descriptors"
    assert invoke("status", "test").exit_code == 0


@as_root
def test_a_socket_folder_that_another_user_made_first_is_refused():
    os.chown(runtime_folder(), NOBODY, NOBODY)
    with pytest.raises(envloom.EnvloomError, match="another user's"):
        envloom.connect("test")


def raw_output(command):
    """Undecoded until here, since text mode would turn a carriage return into a newline."""
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=ROOT, timeout=100, **merged).stdout.decode()


@pytest.mark.parametrize(
    ("command", "hostile"),
    [("run --steps 3", "step"), ("run --steps 3 --on-fault raise", "step"), ("run", "build"),
     ("serve", "build")],
)  # fmt: skip
def test_commands_show_control_characters_as_escapes(command, hostile):
    kwargs = json.dumps({"hostile": hostile})
    assert_inert(raw_output(cli_command(*command.split(), ENV, "-n", 1, "--env-kwargs", kwargs)))


def test_status_and_top_show_control_characters_as_escapes(exposed):
    for command in ("status test", "status --json", "top --interval .01", "top --json"):
        assert_inert(invoke(*command.split()).stdout_bytes.decode())


@pytest.mark.parametrize(
    ("on_fault", "call"),
    [("restart", f"step([{RAISE}])"), ("raise", f"step([{RAISE}])"),
     ("restart", "call('complain')")],
)  # fmt: skip
def test_a_learners_warnings_and_uncaught_errors_show_them_as_escapes(on_fault, call):
    code = (
        f"import envloom; p = envloom.make({ENV!r}, 1, on_fault={on_fault!r}); p.reset(); p.{call}"
    )
    assert_inert(raw_output([sys.executable, "-c", code]))

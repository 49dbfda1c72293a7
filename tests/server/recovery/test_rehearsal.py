"""A rehearsal has no effect, names the one that it stopped, and lets harmless work through."""

import json
import subprocess
import sys

import pytest

from envloom.shared.system import seccomp

pytestmark = pytest.mark.skipif(bool(seccomp.lacking()), reason="this machine holds no rehearsals")

EFFECTS = {
    "open_database": "open.db",
    "new_database": "new.db",
    "memmap": "wrote to {}/mapped",
    "anonymous_mapping": "wrote to shared memory",
    "file_from_c": "wrote to {}/kept",
    "new_file": "wrote to {}/new",
    "swallowed_error": "wrote to {}/updated",
    "socket_send": "a connection",
    "pipe_read": "read from a connection",
    "fifo": "opened {}/fifo",
    "child": "started a process",
    "folder": "made the folder {}/folder",
    "rename": "renamed {}/kept",
    "removal": "removed {}/kept",
    "lock": "{}/updated",
    "signal_to_parent": "sent a signal",
    "log_without_logs": "wrote to {}/kept",
    "hang": "hung",
    "crash": "died",
    "exception": "ZeroDivisionError",
    "lasting_thread": "holds a thread (lasting)",
    "with_a_thread": "holds a thread (sender)",
    "without_libseccomp": "libseccomp",
}
HARMLESS = {
    "logs": None,
    "reading": ["cd", [0, 1, 2], [[7]]],
    "temporary_files": "kept",
    "existing_folder": None,
    "own_thread": 1,
    "constructor": [3, "new"],
    "global_generator": True,
}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    """From a process of its own, since pytest's may hold threads."""
    folder = tmp_path_factory.mktemp("rehearsals")
    command = [sys.executable, "-m", "tests.server.recovery.rehearsed", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout)


@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_is_stopped_and_named(findings, name):
    folder, found = findings
    assert EFFECTS[name].format(folder) in (found[name]["why"] or "")
    assert found[name]["untouched"]


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_work_is_shown(findings, name):
    assert findings[1][name] == {"why": None, "results": [HARMLESS[name]], "untouched": True}

import socket
import stat

import pytest

from envloom.shared.errors import Refused
from envloom.shared.protocol.endpoints import Listener


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "mine").mkdir()
    folder.chmod(0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ENVLOOM_RUNTIME_DIR", str(folder))
    return folder


@pytest.mark.parametrize("contents", ["", "the user's own"])
def test_the_users_folder_and_lock_file_stay_as_they_are(folder, contents):
    (folder / "s.lock").write_text(contents)
    listener = Listener("s")
    assert stat.S_IMODE((folder / "s.sock").stat().st_mode) == 0o600
    listener.close()
    assert {x.name: x.read_text() for x in folder.iterdir()} == {"s.lock": contents}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755


def test_a_file_or_another_programs_socket_is_not_taken_over(folder):
    (folder / "file.sock").touch()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind("live.sock")
        other.listen()
        for name in "file", "live":
            with pytest.raises(Refused, match="no server's socket"):
                Listener(name)
    assert sorted(x.name for x in folder.iterdir()) == ["file.sock", "live.sock"]


def test_a_server_whose_files_were_removed_leaves_its_successors(folder):
    first = Listener("s")
    for path in folder.iterdir():
        path.unlink()
    second = Listener("s")
    first.close()
    assert sorted(x.name for x in folder.iterdir()) == ["s.lock", "s.sock"]
    second.close()
    assert not list(folder.iterdir())

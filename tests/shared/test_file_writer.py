import errno
import os
import resource
import socket
import stat

import pytest

from envloom.shared.file_writer import check_writable, write_file, write_new_file

NOBODY = 65534


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "files").mkdir()
    monkeypatch.chdir(folder)
    umask = os.umask(0o022)
    yield folder
    os.umask(umask)


@pytest.fixture
def old(folder):
    (folder / "old").write_bytes(b"old")
    return folder / "old"


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(("private", "expected"), [(True, 0o600), (False, 0o644)])
def test_a_new_file_is_private_or_follows_the_umask(folder, private, expected):
    write_file("named", [b"a"], private=private)
    write_new_file(folder / "chosen", [b"a"], private=private, number_at=1)
    assert mode("named") == mode("chosen") == expected


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("kept", [0o600, 0o640, 0o666])
def test_a_file_keeps_its_permissions_and_its_draft_is_private(folder, old, kept, private):
    def chunks():
        yield oct(mode(*folder.glob(".envloom-*"))).encode()

    old.chmod(kept)
    os.utime(old, (0, 0))
    owner = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(old, *owner)
    write_file(old, chunks(), private=private)
    assert (mode(old), old.stat().st_uid, old.stat().st_gid) == (kept, *owner)
    assert old.read_bytes() == b"0o600" and old.stat().st_mtime > 0


def test_a_link_stays_and_another_name_of_the_file_keeps_the_old_contents(folder, old):
    os.symlink("old", "latest")
    os.link("old", "best")
    write_file("latest", [b"new"], private=True)
    assert os.readlink("latest") == "old"
    assert (old.read_bytes(), (folder / "best").read_bytes()) == (b"new", b"old")


def test_a_pipe_is_written_into_and_one_that_nobody_reads_is_an_error():
    os.mkfifo("pipe")
    with pytest.raises(OSError, match="pipe"):
        write_file("pipe", [b"lost"], private=True)
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file("pipe", [b"a", b"b"], private=True)
        assert reader.read() == b"ab" and stat.S_ISFIFO(os.stat("pipe").st_mode)


@pytest.mark.parametrize("name", ["socket", ".", "", "missing/", "missing/file", "loop"])
def test_what_cannot_be_a_file_is_refused_by_name(name):
    os.symlink("loop", "loop")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    for attempt in check_writable, lambda path: write_file(path, [b"a"], private=True):
        with pytest.raises(OSError) as caught:
            attempt(name)
        assert caught.value.filename == name
    assert sorted(os.listdir()) == ["loop", "socket"] and os.path.islink("loop")


@pytest.mark.parametrize(("of_folder", "of_file"), [(0o777, 0o444), (0o555, 0o666)])
def test_what_is_read_only_stays_as_it_is(folder, old, of_folder, of_file):
    old.chmod(of_file), folder.chmod(of_folder)
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        with pytest.raises(PermissionError, match="old"):
            write_file("old", [b"new"], private=True)
    finally:
        os.seteuid(user)
    assert old.read_bytes() == b"old"


def test_a_write_that_runs_out_of_room_leaves_the_folder_as_it_was(old):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as named:
            write_file(old, [bytes(200)], private=True)
        with pytest.raises(OSError) as chosen:
            write_new_file(old, [bytes(200)], private=True, number_at=3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert named.value.errno == chosen.value.errno == errno.EFBIG
    assert os.listdir() == ["old"] and old.read_bytes() == b"old"


def test_a_dead_writers_draft_is_removed_and_a_live_ones_is_not(folder, old):
    drafts = []

    def overtaken():
        drafts.extend(folder.glob(".envloom-*"))
        write_file(old, [b"first"], private=True)
        yield b"second"

    write_file(old, overtaken(), private=True)
    assert old.read_bytes() == b"second"
    drafts[0].write_bytes(b"as a kill leaves it")
    write_file(old, [b"third"], private=True)
    assert os.listdir() == ["old"]


def test_a_name_that_envloom_chose_replaces_nothing_and_follows_no_link(folder):
    (folder / "a.json").write_bytes(b"old")
    os.symlink("elsewhere", "a-2.json")
    path = write_new_file(folder / "a.json", [b"new"], private=True, number_at=1)
    assert (path.name, path.read_bytes()) == ("a-3.json", b"new")
    assert (folder / "a.json").read_bytes() == b"old" and not os.path.exists("elsewhere")

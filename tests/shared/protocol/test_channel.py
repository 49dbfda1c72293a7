import contextlib
import os
import resource
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envloom.shared.errors import Refused
from envloom.shared.faults.panic import Alert
from envloom.shared.protocol.channel import MAX_MESSAGE_BYTES, MAX_REQUEST, Channel, pack, unpack
from envloom.shared.protocol.messages import Alerts, Built, Done


@contextlib.contextmanager
def channels(limit=MAX_MESSAGE_BYTES):
    one, other = socket.socketpair()
    with (
        contextlib.closing(Channel(one)) as sender,
        contextlib.closing(Channel(other, limit)) as receiver,
    ):
        yield sender, receiver


@given(st.lists(st.binary(), max_size=4), st.integers(1, 9))
def test_messages_arrive_whole_however_the_stream_is_cut(values, piece):
    bodies = [pack(Built(value)) for value in values]
    stream = b"".join(len(body).to_bytes(4, "big") + body for body in bodies)
    received = []
    with channels() as (sender, receiver):
        for start in range(0, len(stream), piece):
            sender.socket.sendall(stream[start : start + piece])
            receiver.fill()
            received += [message.spec for message in iter(receiver.take, None)]
    assert received == values


@given(st.binary(max_size=30))
def test_a_body_that_is_no_message_is_refused(body):
    with channels() as (sender, receiver):
        sender.socket.sendall(len(body).to_bytes(4, "big") + body.replace(b"type", b"tipe"))
        with pytest.raises(Refused, match="expected a msgpack map"):
            receiver.receive(5)


def test_an_oversized_message_is_refused_before_its_body_comes():
    with channels(MAX_REQUEST) as (sender, receiver):
        sender.socket.sendall((MAX_REQUEST + 1).to_bytes(4, "big"))
        with pytest.raises(Refused, match="at most 65,536 bytes but received 65,537"):
            receiver.receive(5)


def test_more_descriptors_than_one_send_holds_stay_with_their_message(tmp_path):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024:
        pytest.skip("it needs more open files")
    with (
        channels() as (sender, receiver),
        open(tmp_path / "a", "w") as a,
        open(tmp_path / "b", "w") as b,
    ):
        sender.send(Done(fds=[a.fileno()] * 260))
        sender.send(Done(fds=[b.fileno()]))
        for file, count in (a, 260), (b, 1):
            descriptors = receiver.receive(5).fds
            assert [os.path.sameopenfile(x, file.fileno()) for x in descriptors] == [True] * count
            for descriptor in descriptors:
                assert not os.get_inheritable(descriptor)
                os.close(descriptor)


def test_a_sender_that_must_not_block_queues_what_does_not_fit():
    message = Alerts([Alert(None, os.urandom(3_000_000), 2**64 - 1, "\udc80")])
    with channels() as (sender, receiver):
        sender.socket.setblocking(False)
        sender.send(message)
        assert sender.sending
        while sender.sending:
            receiver.fill()
            sender.flush()
        assert receiver.receive(5) == message


def test_silence_is_a_timeout_and_a_closed_peer_an_end_of_file():
    with channels() as (sender, receiver):
        with pytest.raises(TimeoutError):
            receiver.receive(0.01)
        sender.close()
        receiver.send(Done())
        with pytest.raises(EOFError):
            receiver.receive(5)


def test_lone_surrogates_pass_in_keys_and_paths_too():
    value = {"\udc80": [Path("/\udcff"), "é", b"\xff"]}
    assert unpack(pack(value)) == {"\udc80": ["/\udcff", "é", b"\xff"]}

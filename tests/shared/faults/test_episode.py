import numpy as np
from gymnasium.spaces import Discrete

from envloom.shared.faults.episode import Episode, Opening, RecordedCall, Step


def test_a_script_puts_each_call_where_it_was_made():
    earlier, first, second, last = (
        RecordedCall(episode, step, "set", "x", b"", True)
        for episode, step in [(2, 9), (3, 0), (3, 1), (3, 2)]
    )
    episode = Episode(b"anchor", 2, [np.array([4, 5])], [], [earlier, first, second, last])
    expected = [earlier, Opening(), first, Step(0, 4), second, Step(1, 5), last]
    assert list(episode.script(Discrete(6), 3)) == expected

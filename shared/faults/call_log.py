"""The record of ``set_attr`` and ``call``, which a coordinator or a cluster's learner keeps."""

from collections import Counter, defaultdict

from envloom.shared.faults.episode import NotRecorded, RecordedCall

MAX_CALLS = 1024  # per env, of earlier episodes
MAX_EPISODE_CALLS, _POOL_CALLS = 1 << 16, 1 << 20  # past these only the persistent ones are kept
MAX_CALL_BYTES = 16 << 20
MAX_REPEATS = 256  # of one method's calls among the settings
FORGET = RecordedCall(-1, 0, "forget", "", b"", False)  # the env is given another's state and calls


class CallLog:
    """This keeps the calls of each env's episode, and its settings from earlier ones."""

    def __init__(self, envs: int = MAX_CALLS) -> None:
        self._room = max(2 * MAX_CALLS, min(MAX_EPISODE_CALLS, _POOL_CALLS // envs))
        self.overflowed: dict[int, int] = {}  # by env: the last episode that lost calls
        self._calls: defaultdict[int, list[RecordedCall]] = defaultdict(list)
        self._bytes: Counter[int] = Counter()
        self._proposed: tuple[int, list[tuple[int, RecordedCall]]] = 0, []

    def propose(self, command: int, calls: list[tuple[int, RecordedCall]]) -> None:
        """Holds a command's calls until it is known to have been published."""
        self.commit()
        self._proposed = command, calls

    def commit(self, unpublished: int = 0) -> None:
        """Adds the calls that it holds, unless they are those of the ``unpublished`` command."""
        (command, calls), self._proposed = self._proposed, (0, [])
        if command != unpublished:
            for env, call in calls:
                self.add(env, call)

    def of(self, env: int, episode: int) -> list[RecordedCall]:
        """The settings from before ``episode``, then all that was done in it."""
        calls = self._calls.get(env, [])
        earlier = _persistent([call for call in calls if call.episode < episode])
        return earlier + [call for call in calls if call.episode >= episode]

    def settings(self, env: int) -> list[RecordedCall]:
        return as_settings(self._calls.get(env, []))

    def to_replay(self, env: int, episode: int) -> list[RecordedCall]:
        """Returns the same as ``of``, unless some of that episode's calls have been dropped."""
        if self.overflowed.get(env) == episode:
            raise NotRecorded("the episode had more calls than the journal keeps")
        return self.of(env, episode)

    def forget(self, env: int) -> None:
        self._calls.pop(env, None), self._bytes.pop(env, None), self.overflowed.pop(env, None)

    def add(self, env: int, call: RecordedCall) -> None:
        if call.kind == FORGET.kind:
            self.forget(env)
            return
        calls = self._calls[env]
        full = len(calls) >= self._room or self._bytes[env] > MAX_CALL_BYTES
        if full and calls[-1].episode == call.episode:
            self.overflowed[env] = call.episode
        if full or (calls and calls[-1].episode != call.episode):
            calls[:] = _persistent(calls)[-MAX_CALLS:]
            self._bytes[env] = 0
        calls.append(call)
        self._bytes[env] += len(call.payload)


def as_settings(calls: list[RecordedCall]) -> list[RecordedCall]:
    """Those that outlive an episode, as if they had been made before the first."""
    return [call._replace(episode=-1, step=0) for call in _persistent(calls)]


def _persistent(calls: list[RecordedCall]) -> list[RecordedCall]:
    """The last value of each attribute, and the latest calls that were made for their effect."""
    seen: Counter[tuple[str, str]] = Counter()
    size: Counter[tuple[str, str]] = Counter()
    kept = []
    for call in reversed(calls):
        key = call.kind, call.name
        limit = MAX_REPEATS if call.kind == "call" else 1
        if call.persistent and seen[key] < limit and size[key] < MAX_CALL_BYTES:
            seen[key] += 1
            size[key] += len(call.payload)
            kept.append(call)
    return kept[::-1]

"""A learner's part of a named server, whose seeds count from its own first env."""

from envloom.client.core.connection import Connection
from envloom.client.core.local import LocalTransport
from envloom.shared.memory.control import RESET, Requests


class LeasedTransport(LocalTransport):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)  # which waits for what the learner before left in flight
        self._orders.first_env_id = self.env_ids.start
        connection.begin_lease()

    def ask(self, operation: int, requests: Requests) -> None:
        if operation == RESET:
            first = self.env_ids.start
            requests = {
                worker: {i: start._replace(first_env_id=first) for i, start in starts.items()}
                for worker, starts in requests.items()
            }
        super().ask(operation, requests)

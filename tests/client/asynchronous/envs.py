"""Envs for the async pool. They import little, since each of their templates imports this."""

import asyncio
import contextlib
import io
import random


class Repl:
    """Runs Python, and shows what that prints. Like many such envs, it shows exceptions too."""

    def __init__(self, setup="", catches=False):
        self.names, self.catches = {"env": self, "random": random}, catches
        exec(setup, self.names)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
        exec(options or "", self.names)
        return "ready", {"seed": seed}

    def step(self, action):
        with contextlib.redirect_stdout(printed := io.StringIO()):
            try:
                exec(action, self.names)
            except Exception as error:
                if not self.catches:
                    raise
                print(type(error).__name__)
        return printed.getvalue().strip(), 1.0, action == "'done'", False, {}

    def evaluate(self, source):
        return eval(source, self.names)

    def close(self):
        self.names.get("on_close", int)()


class Echo:
    """Returns whatever it is given as its step's result."""

    def reset(self):
        return None, {}

    def step(self, action):
        return action() if callable(action) else action


class Awaiting:
    async def reset(self, *, seed=None, options=None):
        self.queue, self.loop = asyncio.Queue(), asyncio.get_running_loop()
        self.doubler = asyncio.create_task(self._double())
        self.total = 0
        return 0, {}

    async def _double(self):
        while True:
            number = await self.queue.get()
            self.total += 2 * number
            self.queue.task_done()

    async def step(self, action):
        if action == "hang":
            await asyncio.Event().wait()
        if action == "thread":  # whose answer wakes the loop through its socket
            return await asyncio.to_thread(int, "7"), 0.0, False, False, {}
        self.queue.put_nowait(action)
        await self.queue.join()
        return self.total, 0.0, False, False, {}

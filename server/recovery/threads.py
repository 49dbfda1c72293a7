"""Finds the threads that a fork of this process would miss."""

import os
import threading

from envloom.shared import system

ALLOCATOR_THREADS = {"jemalloc_bg_thd"}  # which pandas brings with pyarrow; os.fork does without


def needed_threads() -> list[str]:
    """Lists their names. A progress bar and ``pygame.init()`` each leave one that is not missed."""
    of_python = {thread.native_id: thread for thread in threading.enumerate()}
    return [
        of_python[task].name if task in of_python else name
        for task, name in system.thread_names().items()
        if task != os.getpid()
        and name != "SDLTimer"
        and type(of_python.get(task)).__name__ != "TMonitor"
    ]

import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


@pytest.fixture(autouse=True)
def private_folders(monkeypatch):
    """Keep each test's sockets and reports away from the user's own."""
    folder = tempfile.mkdtemp(prefix="envloom-test-")
    monkeypatch.setenv("ENVLOOM_RUNTIME_DIR", f"{folder}/run")
    monkeypatch.setenv("XDG_STATE_HOME", f"{folder}/state")
    yield
    shutil.rmtree(folder, ignore_errors=True)

"""The tutorial runs word for word, and prints what it shows."""

import doctest
import os
import re
import subprocess
import sys

from tests.support import ROOT

FILE = re.compile(r"Save this as\s`(?P<name>[^`]+)`:\n\n```python\n(?P<code>.*?)^```", re.S | re.M)
COMMAND = re.compile(r"^\$ (?P<command>[^\n]*)\n(?P<output>.*?)(?=^\$ |^```)", re.S | re.M)


def test_the_tutorial_runs_as_shown(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    files, commands = FILE.findall(page), COMMAND.findall(page)
    assert len(files) == page.count("```python") and len(commands) == page.count("\n$ ") > 0
    for name, code in files:
        (tmp_path / name).write_text(code)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for command, shown in commands:
        printed = subprocess.run(
            command,
            shell=True,
            cwd=tmp_path,
            env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=100,
        ).stdout
        is_as_shown = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
        assert is_as_shown, f"$ {command}\n{printed}"

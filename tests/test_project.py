"""The project as it is shipped and checked."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import envloom
from tests.support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("[a-z]*.md"))]
PAGES.remove(ROOT / "docs" / "tutorial.md")  # whose blocks are files: see test_tutorial.py
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OPTIONAL = ("torch", "stable_baselines3", "sb3_contrib", "ray")


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for folder in ("envloom", "server", "client", "shared"):
        ignored = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=ignored)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


def run(*command, **kwargs):
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **kwargs)


@pytest.mark.timeout(300)
def test_a_wheel_has_one_top_level_name_and_runs_outside_the_checkout(checkout, tmp_path):
    built = run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)  # via the sdist
    assert built.returncode == 0, built.stdout + built.stderr
    with zipfile.ZipFile(next((checkout / "dist").glob("*.whl"))) as wheel:
        tops = {name.split("/")[0] for name in wheel.namelist()}
        assert {name for name in tops if not name.endswith(".dist-info")} == {"envloom"}
        assert "envloom/py.typed" in wheel.namelist()
        assert f"envloom-{envloom.__version__}.dist-info" in tops
        wheel.extractall(tmp_path / "site")
    code = """
        import envloom.cli, envloom.server
        print(envloom.server.__file__)
        envloom.cli.main(["run", "CartPole-v1", "--steps", "5"])
    """
    ran = run_python(code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith(str(tmp_path / "site")) and "16 envs" in ran.stdout


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("tool", "fault", "complaint"),
    [
        ("mypy", "planted: int = 'text'", "client/planted.py:1: error"),
        ("lint-imports", "import envloom.server.main", "envloom.client.planted -> envloom.server"),
    ],
)
@pytest.mark.thorough_cases("mypy-*")
def test_the_checks_see_a_fault_planted_in_the_client(checkout, tool, fault, complaint):
    (checkout / "client" / "planted.py").write_text(fault + "\n")
    checked = run(os.path.join(os.path.dirname(sys.executable), tool), cwd=checkout)
    assert checked.returncode == 1
    assert complaint in checked.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.thorough_cases("cluster.md")
def test_the_code_in_the_docs_runs(page, tmp_path):
    code = "\n".join(BLOCK.findall(page.read_text()))
    needs = {**{name: name for name in OPTIONAL}, "make_cluster": "ray", "weiss": "weiss_sim"}
    for word, module in needs.items():
        if re.search(rf"\b{word}\b", code):
            pytest.importorskip(module)
    ran = run_python(code, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", envloom.__all__)
def test_a_public_name_has_docstrings_and_is_in_the_reference(name):
    public = getattr(envloom, name)
    members = vars(public) if inspect.isclass(public) else {}
    documented = [public] + [
        getattr(public, key)
        for key, member in members.items()
        if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
    ]
    assert [each for each in documented if not inspect.getdoc(each)] == []
    assert re.search(rf":: {name}\b", (ROOT / "docs" / "api.md").read_text())


def test_the_core_imports_no_extra_and_the_learner_imports_no_server():
    code = """
        import sys, envloom
        with envloom.make("CartPole-v1", 2) as pool:
            pool.as_gymnasium().reset()
        print(*sys.modules)
    """
    modules = set(run_python(code).stdout.split())
    assert "envloom.client.pool" in modules
    assert not modules & {*OPTIONAL, "envloom.server", "pettingzoo", "psutil", "matplotlib"}


def test_the_messages_in_troubleshooting_are_in_the_source():
    files = [
        x for top in ("client", "server", "shared", "envloom") for x in (ROOT / top).rglob("*.py")
    ]
    source = "".join(x.read_text() for x in files)
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    messages = re.findall(r"`([^`]+)`", " ".join(cells))
    assert messages and [x for x in messages if x not in source] == []

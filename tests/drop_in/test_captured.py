"""What a callable captures: large data, env objects, and things that must not be copied."""

import multiprocessing
import threading
from multiprocessing.shared_memory import SharedMemory

import gymnasium
import numpy as np
import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from envloom.server.instances.builder import Builder
from envloom.shared.faults.reports import read_report
from envloom.shared.options import Options
from envloom.shared.protocol.launch import Launch
from envloom.shared.recipe import Recipe
from tests.drop_in.envs import Plain, singleton


def recipe_of(env, count, *, inherited=False, **options):
    options = Options(num_envs=count, **options)
    launch = Launch(Recipe.of(env, options, inherited=inherited), options)
    return Launch.read(launch.write()).recipe


def built(env, count, **options):
    builder = Builder(recipe_of(env, count, **options))
    return [builder.build(i) for i in range(count)]


def size_of(recipe):
    return sum(map(len, [*recipe.makers, *recipe.kwargs, *recipe.parts.values()]))


DATA = {
    "array": lambda: np.arange(50_000.0),
    "columns": lambda: np.asfortranarray(np.arange(50_000.0).reshape(500, 100)),
    "tensor": lambda: pytest.importorskip("torch").arange(50_000.0),
    "numbers": lambda: list(map(float, range(50_000))),
    "table": lambda: {k: float(k) for k in range(50_000)},
    "rows": lambda: [np.arange(10.0) + k for k in range(2_000)],
}


@pytest.mark.parametrize("kind", DATA)
def test_data_travels_once_and_each_env_changes_only_its_own(kind):
    data = DATA[kind]()
    makers = [lambda i=i: Plain(data=data, again=data, rank=i) for i in range(8)]
    assert size_of(recipe_of(makers, 8)) < 1.1 * size_of(recipe_of(makers[:1], 1))
    first, *_, last = built(makers, 8)
    first.data[7] += 1
    assert first.again is first.data and type(last.data) is type(data)
    assert np.array_equal(first.data[7], data[7] + 1)
    assert np.array_equal(last.data[7], data[7]) and len(last.data) == len(data)


def test_an_array_is_held_once_by_a_file_that_all_envs_map():
    data = np.ones(1 << 16)
    envs = built(Plain, 3, env_kwargs={"data": data})
    files = set()
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *_ in map(str.split, maps):
            low, high = (int(x, 16) for x in span.split("-"))
            files |= {inode for env in envs if low <= env.data.ctypes.data < high}
    assert len(files) == 1 and files != {"0"}


def test_an_item_that_is_also_captured_alone_stays_one_object():
    tasks = [{"goal": [k] * 20} for k in range(3_000)]
    for env in built([lambda task=task: Plain(tasks=tasks, task=task) for task in tasks[:2]], 2):
        assert any(task is env.task for task in env.tasks)


def test_a_report_holds_only_its_own_envs_data_and_replays():
    makers = [lambda x=np.full(10_000, k): Plain(reward=float(x[0]), data=x) for k in range(3)]  # noqa: B008
    with envloom.make(makers, num_workers=1) as pool:
        pool.reset()
        assert pool.step([0, 0, 0]).rewards.tolist() == [0, 1, 2]
        pool.step([0, 0, 1])
        [panic] = pool.panics()
    report = read_report(panic.report_path)
    assert list(report.recipe.parts.values()) == [np.full(10_000, 2).tobytes()]
    assert replay(report).playback.panic.fingerprint == panic.fingerprint


@pytest.mark.parametrize("inherited", [False, True])
@pytest.mark.parametrize("shape", ["itself", "wrapped", "attribute", "list", "argument"])
def test_each_row_has_its_own_copy_of_a_captured_env(shape, inherited):
    env = Plain()
    given, options = {
        "itself": (lambda: env, {}),
        "wrapped": (lambda: gymnasium.Wrapper(env), {}),
        "attribute": (lambda: Plain(inner=env), {}),
        "list": ([lambda: env] * 3, {}),
        "argument": (gymnasium.Wrapper, {"env_kwargs": {"env": env}}),
    }[shape]
    envs = built(given, 3, inherited=inherited, **options)
    assert len({id(getattr(x, "inner", x.unwrapped)) for x in envs}) == 3


@pytest.mark.parametrize("method", ["template", "spawn", "fork"])
def test_rows_of_one_captured_env_step_apart_and_outlive_a_crash(method):
    env = Plain()
    with envloom.make(lambda: env, 3, num_workers=1, start_method=method) as pool:
        pool.reset()
        assert pool.step([0, 0, 0]).obs[:, 0].tolist() == [1, 1, 1]
        pool.step([0, 2, 0])
        assert pool.step([0, 0, 0]).obs[:, 0].tolist() == [3, 1, 3]


def test_an_env_that_cannot_be_copied_is_refused_for_a_second_row():
    env = Plain(lock=threading.Lock())
    assert built(lambda: env, 1, inherited=True) == [env]
    for maker, inherited in (lambda: env, True), (singleton, False):
        with pytest.raises(envloom.EnvloomError, match=r"one Plain object.*isolate=True"):
            built(maker, 2, inherited=inherited)


SHARED = {
    "queue": lambda _: multiprocessing.Queue(),
    "pipe": lambda _: multiprocessing.Pipe()[0],
    "event": lambda _: multiprocessing.Event(),
    "value": lambda _: multiprocessing.Value("d"),
    "raw value": lambda _: multiprocessing.RawValue("d"),
    "view": lambda _: np.frombuffer(multiprocessing.RawArray("d", 4))[1:],
    "tensor": lambda _: pytest.importorskip("torch").zeros(1).share_memory_(),
    "module": lambda _: pytest.importorskip("torch").nn.Linear(1, 1).share_memory(),
    "lock": lambda _: threading.Lock(),
}


@pytest.mark.parametrize("kind", SHARED)
def test_what_is_meant_to_be_shared_is_inherited_or_refused(kind, tmp_path):
    shared = SHARED[kind](tmp_path)
    for env, options in (lambda: Plain(x=shared), {}), (Plain, {"env_kwargs": {"x": shared}}):
        with pytest.raises(TypeError, match="start_method='fork'"):
            recipe_of(env, 1, **options)
        assert built(env, 1, inherited=True, **options)[0].x is shared


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[1], lambda x: x[::-1, 2], lambda x: np.asarray(x).T]
)
def test_writes_to_a_mapped_file_reach_it_but_not_from_a_report(view, tmp_path):
    data = np.memmap(tmp_path / "data", np.int32, "w+", offset=5000, shape=(3, 4))
    data[:] = np.arange(12).reshape(3, 4)
    part, expected = view(data), np.array(data)
    recipe = recipe_of(lambda: Plain(x=part), 1)
    Builder(Recipe(**recipe.stored())).build(0).x[...] += 1000
    Builder(recipe).build(0).x[...] += 100
    view(expected)[...] += 100
    np.testing.assert_array_equal(np.fromfile(data.filename, np.int32, offset=5000), expected.flat)


def test_what_travels_by_name_or_is_only_read_is_not_refused(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(4))
    files = [np.load(tmp_path / "data.npy", mmap_mode=mode) for mode in "rc"]
    block = SharedMemory(create=True, size=8)
    try:
        [env] = built(lambda: Plain(files=files, block=block), 1)
        block.buf[0] = 5
        assert (env.block.buf[0], env.files[0][3], env.files[1][3]) == (5, 3, 3)
    finally:
        block.unlink()

import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import envloom
from tests.support.learner_envs import Generated

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    parts = spaces.Tuple([spaces.Discrete(3), spaces.Text(4)])
    space = spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), parts=parts)
    options = {"columns": {"x": "float32"}, "report_dir": tmp_path_factory.mktemp("reports")}
    with envloom.make(lambda: Generated(space, spaces.Discrete(2), "mixed"), 4, **options) as pool:
        yield pool


def step(pool):
    return pool.step(torch.zeros(4, dtype=torch.int64))


def test_cpu_tensors_share_the_batchs_memory_and_nesting(pool):
    pool.reset()
    batch = step(pool)
    tensors = batch.torch()
    for tensor, array in [
        (tensors.obs["image"], batch.obs["image"]),
        (tensors.obs["parts"][0], batch.obs["parts"][0]),
        (tensors.columns["x"], batch.columns["x"]),
        (tensors.rewards, batch.rewards),
        (tensors.valid, batch.valid),
    ]:
        assert tensor.data_ptr() == array.ctypes.data and tensor.numpy().dtype == array.dtype
    assert tensors.obs["parts"][1] == batch.obs["parts"][1]
    assert tensors.masks is None and len(tensors) == 4


def test_every_field_converts_and_none_lets_a_worker_be_corrupted(pool):
    pool.reset()
    batch = step(pool)
    tensors = batch.torch("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in dir(tensors):
            if isinstance(array := getattr(batch, name), np.ndarray):
                assert getattr(tensors, name).numpy().tobytes() == array.tobytes()
    tensors.episode_return.fill_(-1)
    assert (step(pool).episode_return >= 0).all()
    with pytest.raises(AttributeError, match="no field 'reward'"):
        _ = tensors.reward


def test_tensors_keep_their_values_whenever_they_are_read(pool):
    batch = pool.reset()
    image, early, late = batch.obs["image"].tolist(), batch.torch().obs, batch.torch()
    step(pool), step(pool), step(pool)
    assert early["image"].tolist() == late.obs["image"].tolist() == image


def test_another_device_gets_every_part(pool):
    obs = pool.reset().torch("meta").obs
    assert obs["image"].is_meta and obs["parts"][0].is_meta and obs["image"].shape == (4, 2, 2)


def test_cuda_is_refused_where_there_is_none(pool, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no CUDA device"):
        pool.reset().torch("cuda")


def test_a_failed_pin_is_left_to_another_thread_on_the_device_that_was_asked_for(monkeypatch):
    """Against a stand-in, since CUDA keeps a device and a last error for each thread."""
    from envloom.client.adapters.torch_batch import _pin

    cuda, devices = threading.local(), []

    def register(*_):
        devices.append(cuda.device)
        cuda.last_error = 1
        return 1

    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(cuda, "device", index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: cuda.device)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=register))
    cuda.device, segments = 2, [np.zeros(8), np.zeros(8)]
    for segment, device in zip(segments, ("cuda:1", "cuda"), strict=True):
        with pytest.warns(UserWarning, match="could not pin"):
            _pin(segment, torch.device(device))
    assert (devices, vars(cuda)) == ([1, 2], {"device": 2})

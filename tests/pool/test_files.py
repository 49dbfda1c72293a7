"""What a pool saves replaces nothing of the user's, and shows no secret to others."""

import shutil

import gymnasium
import pytest
from click.testing import CliRunner

import envloom
from envloom.cli import main
from envloom.client.learning.video import Video
from tests.support.evaluation_envs import Dice, brightness, by_obs

INLINE = {"start_method": "inline"}


class Failing(gymnasium.Wrapper):
    def __init__(self, removes=None):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.removes = removes

    def step(self, action):
        if not self.removes:
            raise KeyError("planted")
        shutil.rmtree(self.removes, ignore_errors=True)
        return super().step(action)


def test_a_new_checkpoint_is_private(tmp_path):
    with envloom.make("CartPole-v1", 1, **INLINE) as pool:
        pool.reset()
        pool.save(tmp_path / "envs")
    assert (tmp_path / "envs").stat().st_mode & 0o777 == 0o600


def test_two_runs_with_the_same_fault_keep_both_reports(tmp_path):
    paths = []
    for _ in range(2):
        with envloom.make(Failing, 1, seed=0, report_dir=tmp_path / "r", **INLINE) as pool:
            pool.reset(), pool.step([0])
            paths.append(pool.panics()[0].report_path)
    assert len(set(paths)) == 2 and set(paths) == set((tmp_path / "r").iterdir())


def test_an_evaluation_keeps_the_videos_that_are_there(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    (tmp_path / "episode-0000.mp4").write_text("earlier")
    with envloom.make(Dice, 1, env_kwargs={"render_mode": "rgb_array"}, **INLINE) as pool:
        (path,) = pool.evaluate(by_obs, 1, video=tmp_path).videos
    assert path.name == "episode-0000-2.mp4" and brightness(path)[0] == 0
    assert (tmp_path / "episode-0000.mp4").read_text() == "earlier"


def test_a_video_that_ffmpeg_cannot_finish_is_an_error(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    video = Video(tmp_path / "a.mp4", {"render_fps": -1})
    video.add(gymnasium.spaces.Box(0, 255, (4, 4, 3), "uint8").sample())
    with pytest.raises(OSError, match="ffmpeg ended with status"):
        video.close()
    assert not video.path.exists()


def test_a_run_outlasts_a_failed_save_and_ends_with_a_plain_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    flags = "-n 1 --steps 3 --start-method inline --checkpoint out/envs --checkpoint-every 1e-9"
    arguments = [f"{__name__}:Failing", "--env-kwargs", '{"removes": "out"}', *flags.split()]
    result = CliRunner().invoke(main, ["run", *arguments], catch_exceptions=False)
    assert result.exit_code == 2 and result.stderr.count("cannot write") == 3


def test_a_deleted_working_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(envloom.EnvloomError, match="working folder has been deleted"):
        envloom.make("CartPole-v1", 1)

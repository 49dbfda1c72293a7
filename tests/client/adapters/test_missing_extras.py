from tests.support import run_python


def test_the_error_names_the_install_command(tmp_path):
    code = """
        import sys, envloom
        kwargs = {"render_mode": "rgb_array"}
        with envloom.make("CartPole-v1", 1, start_method="inline", env_kwargs=kwargs) as pool:
            sys.modules.update(dict.fromkeys(["torch", "torchrl", "tianshou", "imageio_ffmpeg"]))
            for use in pool.as_torchrl, pool.as_tianshou, lambda: pool.evaluate(max, 1, video="."):
                try:
                    use()
                except ModuleNotFoundError as error:
                    print(str(error).partition("Run: ")[2])
    """
    extras = "torchrl", "tianshou", "video"
    expected = [f"pip install 'envloom[{extra}]'" for extra in extras]
    ran = run_python(code, cwd=tmp_path)
    assert ran.stdout.splitlines() == expected, ran.stderr

"""This is the list of what envloom relies on in other projects beyond their public interfaces.

Each entry says why no public way serves. ``tests/shared/test_compat.py`` fails when a name moves,
when its user no longer needs it, and when the source has a private name that is not here.
"""

from typing import NamedTuple


class Reliance(NamedTuple):
    """This is one file's use of the private parts of another project."""

    user: str
    names: tuple[str, ...]  # as "module:attribute"; with "()", an attribute of an instance
    reason: str
    test: str = ""  # the one that holds it, if it has no name or one with no module


RELIANCES = (
    Reliance(
        "server/exiting.py",
        (
            "atexit:_clear",
            "atexit:_run_exitfuncs",
            "logging:_handlerList",
            "threading:_threading_atexits",
            "weakref:finalize._registry",
            "weakref:finalize._exitfunc",
            "multiprocessing.process:_children",
            "multiprocessing:current_process()._config",
            "multiprocessing.util:_finalizer_registry",
            "multiprocessing.util:_run_after_forkers",
            "multiprocessing.util:_run_finalizers",
            "multiprocessing.util:_exit_function",
        ),
        "A fork ends by os._exit, so it takes an exit's steps itself, as multiprocessing does.",
    ),
    Reliance(
        "server/held_signals.py",
        ("_signal:getsignal", "_signal:signal"),
        "The public ones convert handlers to enums, which an inline pool would pay in every step.",
    ),
    Reliance(
        "server/processes.py",
        ("_signal:getsignal", "_signal:signal", "_signal:pthread_sigmask", "_signal:siginterrupt"),
        "For the same conversions, each new worker would copy 90 of the template's pages.",
    ),
    Reliance(
        "shared/memory/segment.py",
        ("multiprocessing.shared_memory:SharedMemory._fd",),
        "A segment is unlinked at once and travels as its descriptor, which has no public name.",
    ),
    Reliance(
        "shared/sharing.py",
        ("multiprocessing.sharedctypes:RawValue()._wrapper", "_ctypes:Array"),
        "Nothing else tells a shared ctypes object from a private one.",
    ),
    Reliance(
        "client/core/rollouts/bindings.py",
        ("abc:_get_dump", "abc:ABC._abc_impl"),
        "A copy of an abstract class needs the classes that were registered with it.",
    ),
    Reliance(
        "shared/pickling.py",
        ("cloudpickle.cloudpickle:_DYNAMIC_CLASS_TRACKER_BY_ID",),
        "cloudpickle would overwrite the attributes of a class that the process has already.",
    ),
    Reliance(
        "shared/configs.py",
        ("omegaconf.basecontainer:BaseContainer._resolvers",),
        "OmegaConf can register a resolver, but cannot list those that it has.",
    ),
    Reliance(
        "client/cluster/ray_session.py",
        (
            "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
            "ray._private.node:Node.start_api_server",
            "_webui_url",
        ),
        "Ray has no option that keeps a local instance off the network.",
        "tests/client/cluster/test_cluster.py",
    ),
    Reliance(
        "server/instances/env_handle.py",
        (
            "gymnasium:Env._np_random",
            "gymnasium:Env._np_random_seed",
            "gymnasium.wrappers:TimeLimit()._max_episode_steps",
        ),
        "Reading np_random makes a generator where there is none, and a spec may be missing.",
    ),
    Reliance(
        "envloom/diagnosis/check/probes.py",
        ("gymnasium:Env._np_random", "gymnasium:Env._np_random_seed"),
        "Reading np_random would hide that a seeded reset has left it unseeded.",
    ),
    Reliance(
        "server/capture/loader.py",
        ("gymnasium:Env._np_random", "gymnasium.spaces:Discrete()._np_random"),
        "A capture must not make a generator where there is none.",
    ),
    Reliance(
        "shared/_speedups.c",
        (
            "gymnasium.wrappers:TimeLimit()._elapsed_steps",
            "gymnasium.wrappers:TimeLimit()._max_episode_steps",
        ),
        "The compiled loop does the work of an outermost TimeLimit.",
    ),
    Reliance(
        "server/capture/survey.py",
        (
            "gymnasium.utils:EzPickle()._ezpickle_args",
            "gymnasium.utils:EzPickle()._ezpickle_kwargs",
            "gymnasium.wrappers:TimeLimit()._saved_kwargs",
            "gymnasium.wrappers:TimeLimit()._cached_spec",
            "gymnasium.wrappers:TimeLimit()._metadata",
            *("_contexts", "_contexts_lock", "_named"),
            *("_warnings", "_warnings_before", "_new_warnings"),
        ),
        "Constructors' arguments, and dm_control's scratch space, are no state.",
        "tests/server/capture/test_stacks.py::test_a_new_env_and_a_used_one_go_on_as_the_source",
    ),
    Reliance(
        "server/capture/natives/ale.py",
        (),
        "ALE's own state lacks its screen and sticky action, so they are found in its C++ heap.",
        "tests/server/capture/test_stacks.py::test_atari_keeps_its_screen_and_the_action_that_sticks",
    ),
    Reliance(
        "shared/own_generators.py",
        (),
        "Copying a PCG64's memory before each reset costs nothing, and asking NumPy does.",
        "tests/shared/test_raw_state.py",
    ),
    Reliance(
        "server/instances/envpool_env.py",
        ("_send", "_recv", "_to"),
        "An engine's own methods spare a step a twentieth of its time in Python.",
        "tests/pool/test_envpool.py::test_each_env_plays_as_in_envpool_with_its_own_seed",
    ),
    Reliance(
        "shared/own_generators.py",
        ("torch:default_generator._cdata",),
        "The global generators' bytes are swapped in place, since their own ways cost ten steps.",
        "tests/pool/test_own_generators.py::test_envs_that_take_turns_draw_what_each_would_alone",
    ),
    Reliance(
        "server/instances/conversions.py",
        ("_env",),
        "dm_control's wrappers have no public way to what they wrap.",
        "tests/pool/test_other_apis.py::test_a_dm_control_task_matches_a_plain_loop",
    ),
    Reliance(
        "server/capture/kinds.py",
        ("_csv:writer",),
        "A CSV writer's class names this as its module.",
    ),
    Reliance(
        "server/logs.py",
        ("logging:Logger.callHandlers",),
        "It is replaced, as a handler on the root would miss loggers that do not propagate.",
        "tests/pool/test_worker_logs.py",
    ),
    Reliance(
        "shared/protocol/log_records.py",
        ("logging:root.manager.loggerDict", "logging:root.manager.disable"),
        "Nothing else lists the loggers, or says up to which level they are disabled.",
    ),
    Reliance(
        "server/tracebacks.py",
        ("linecache:cache",),
        "Tracebacks find the source of pickled code only there.",
        "tests/drop_in/test_script.py::test_workers_have_its_arguments_authkey_and_source",
    ),
    Reliance(
        "client/adapters/gymnasium_env.py",
        ("gymnasium.vector:VectorEnv._add_info",),
        "Infos must be merged just as Gymnasium's own vector envs do it.",
    ),
    Reliance(
        "client/adapters/sb3.py",
        (
            "stable_baselines3.common.vec_env:VecEnv._reset_seeds",
            "stable_baselines3.common.vec_env:VecEnv._reset_options",
        ),
        "A VecEnv's subclass must clear the seeds and options that its base keeps for a reset.",
    ),
    Reliance(
        "client/adapters/torchrl_env.py",
        ("torchrl._utils:seed_generator", "torchrl.envs:EnvBase._skip_tensordict"),
        "Seeds and skipped steps must be those of TorchRL's own batched envs.",
    ),
    Reliance(
        "server/shards/batched/weiss.py",
        (),
        "The engine writes only to arrays that it has made, so their data pointers are replaced.",
        "tests/pool/test_weiss.py::test_the_engine_writes_straight_into_the_slot",
    ),
    Reliance(
        "server/instances/muting.py",
        (),
        "It replaces open() while steps are taken again, as nothing else sees a log opened.",
        "tests/recovery/test_logs.py",
    ),
    Reliance(
        "shared/system/lineage.py",
        (),
        "RLIMIT_LOCKS, which Linux ignores, tags a worker's descendants even after they detach.",
        "tests/recovery/test_no_hang.py",
    ),
)

"""Runs a function on the ranks of a Ray Train job. Ray is imported late, since it reads its environment only once."""

import io
import logging
import math
import os
import secrets
import signal
import site
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from polymoe.config import Config
from polymoe.errors import UserError, suggest
from polymoe.ranks.launch import RankFailed
from polymoe.ranks.processes import loopback_only
from polymoe.store.files import make_folder

T = TypeVar("T")

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second means loopback


@dataclass(frozen=True)
class Cluster:
    ranks: int
    resources: dict[str, float]  # of each rank
    restarts: int
    timeout: float
    scratch: Path  # for Ray's own records
    is_local: bool

    def run(self, function: Callable[[], T], callbacks: Any = ()) -> T:
        """Works like `launch`. If a worker dies, all start again, and the function is expected to resume."""
        from ray.train import TrainingFailedError

        from polymoe.ranks.collectives import LostRank

        restarts = 0
        while True:
            try:
                with _keeping_ctrl_c():
                    return self._trainer(function, callbacks).fit().return_value
            except TrainingFailedError as error:
                failures = getattr(error, "worker_failures", {})
                # An exception would only happen again.
                if raised := next((e for e in failures.values() if isinstance(e, UserError | RankFailed)), None):
                    raise raised from None
                deaths = [f"Rank {rank} died: {e}" for rank, e in failures.items() if not isinstance(e, LostRank)]
                if (restarts := restarts + 1) > self.restarts:
                    raise RankFailed("\n".join(deaths) or str(error)) from None
                print(f"A worker was lost. Restart {restarts} of {self.restarts}.", flush=True)

    def _trainer(self, function: Callable[[], Any], callbacks: Any) -> Any:
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer

        from polymoe.tune.ray_local import LocalTorchConfig

        torch_config: Any = partial(LocalTorchConfig, folder=str(self.scratch)) if self.is_local else TorchConfig
        has_gpu = self.resources.get("GPU", 0) > 0
        return TorchTrainer(
            lambda: _run_rank(function),
            torch_config=torch_config("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout_s=round(self.timeout)),
            scaling_config=ScalingConfig(num_workers=self.ranks, use_gpu=has_gpu, resources_per_worker=self.resources),
            # A name of its own, or Ray would restore the state of an earlier job.
            run_config=RunConfig(name=os.urandom(8).hex(), storage_path=str(self.scratch), callbacks=list(callbacks)),
        )


def _run_rank(function: Callable[[], T]) -> T:
    from polymoe.ranks.collectives import LostRank, Ranks

    try:
        return function()
    except (UserError, LostRank):
        raise
    except Exception:
        raise RankFailed(f"Rank {Ranks.world().rank} failed:\n{traceback.format_exc().rstrip()}") from None


@contextmanager
def _keeping_ctrl_c() -> Iterator[None]:
    """Ray Train takes it over for good, and exits with status 0."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as ending:
        if ending.code:
            raise
        raise KeyboardInterrupt from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


@contextmanager
def connected(address: str, config: Config, ranks: int, jobs: int = 1) -> Iterator[Cluster]:
    """Joins a cluster, or for "local" starts one that ends with the block and has the cores for so many jobs."""
    if "://" in address:
        raise UserError("--ray: found a URL. Run polymoe on a node of the cluster, and give 'auto' or HOST:PORT.")
    resources, is_local = {"CPU": 1.0} | config.ray.resources, address == "local"
    with ExitStack() as stack:
        if is_local:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="polymoe-", ignore_cleanup_errors=True))
            _start_locally(Path(home), cores=max(os.cpu_count() or 1, math.ceil(resources["CPU"] * ranks * jobs)))
        else:
            _join(address)
        import ray

        try:
            _check_resources(resources, ray.cluster_resources(), config.train.device, ranks, can_grow=not is_local)
            make_folder(config.output)
            with tempfile.TemporaryDirectory(prefix=".ray-", dir=config.output, ignore_cleanup_errors=True) as scratch:
                yield Cluster(ranks, resources, config.ray.restarts, config.parallel.timeout, Path(scratch), is_local)
        finally:
            ray.shutdown()


def _start_locally(home: Path, cores: int) -> None:
    """Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless its home folder describes
    the cluster. So its services get such a home, and the workers get the user's back."""
    (home / "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
    user_home = str(Path.home())
    # Ray would keep its token in the home folder, and Python finds a user's packages there.
    os.environ.update(_PRIVATE | loopback_only(), RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        _join("local", num_cpus=cores, include_dashboard=False, runtime_env={"env_vars": {"HOME": user_home}})
    finally:
        os.environ["HOME"] = user_home


def _join(address: str, **options: Any) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError) as error:
        raise UserError(
            f"--ray: cannot use {address!r} ({' '.join(str(error).split())}). Give 'local', or the address of a "
            "running cluster."
        ) from None


def _check_resources(
    resources: dict[str, float], present: dict[str, float], device: str, ranks: int, can_grow: bool
) -> None:
    """Adds a GPU where the device calls for one. Ray would wait in silence for what the cluster lacks."""
    if device.startswith("cuda:"):
        raise UserError(f"train.device: found {device!r}, but Ray chooses each rank's GPU. Use 'cuda'.")
    if device == "cuda" or (device == "auto" and present.get("GPU")):
        resources.setdefault("GPU", 1)
    for name, each in resources.items():
        if each * ranks > present.get(name, 0):
            lack = f"the ranks need {each * ranks:g} {name}, and the cluster has {present.get(name, 0):g}"
            if not can_grow:
                fix = "Ask for less." if name in {*present, "GPU"} else suggest(name, ["CPU", "GPU", "memory"])
                raise UserError(f"ray.resources: {lack}. {fix}")
            print(f"Waiting for the cluster to grow: {lack}.", flush=True)


def train_on_ray(address: str, ranks: int, config: Config) -> None:
    with connected(address, config, ranks) as cluster, _console() as console:
        cluster.run(partial(_train, config.model_copy(update={"tune": None}), console))


def _train(config: Config, console: Any) -> None:
    from polymoe.run.train.train import train

    with redirect_stdout(_QueueWriter(console)):
        train(config)


@contextmanager
def _console() -> Iterator[Any]:
    """Yields a queue whose text is printed here. Ray's own forwarding would bury it in prefixes and in Ray's logs."""
    from ray.exceptions import RayError
    from ray.util.queue import Queue

    queue = Queue(actor_options={"num_cpus": 0})

    def show() -> None:
        with suppress(RayError):
            for text in iter(queue.get, None):
                print(text, end="", flush=True)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield queue
    finally:
        queue.put(None, block=False)
        thread.join()


class _QueueWriter(io.StringIO):
    def __init__(self, queue: Any) -> None:
        super().__init__()
        self._queue = queue

    def write(self, text: str) -> int:
        if text:
            self._queue.put(text)
        return len(text)

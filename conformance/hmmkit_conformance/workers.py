"""Running jobs in fresh processes, so that memory is given back and a crash ends only one job."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar, cast

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

MAX_WORKERS = 4  # by default; each may hold a few gigabytes of compiled programs


def default_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


def _work(run: Callable[[Job], Outcome], jobs: Sequence[Job], results: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Torch's spinning threads starve each other
    for job in jobs:
        results.send(run(job))


def in_workers(
    run: Callable[[Job], Outcome],
    batches: Sequence[Sequence[Job]],
    n_workers: int,
    on_death: Callable[[Job, str], Outcome],
) -> Iterator[tuple[Job, Outcome]]:
    """Each batch gets a new process. If it dies, another takes the jobs after the one it was on."""
    context = multiprocessing.get_context("spawn")  # JAX and CUDA do not survive a fork
    waiting = deque(deque(batch) for batch in batches)
    running: dict[Any, tuple[Any, deque[Job]]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < n_workers:
                jobs, (results, sender) = waiting.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(run, jobs, sender))
                process.start()
                running[results] = process, jobs
                sender.close()
            for ready in cast(list[Any], wait(running)):
                process, jobs = running[ready]
                try:
                    outcome = ready.recv()
                except EOFError:
                    process.join()
                    del running[ready]
                    if not jobs:
                        continue
                    code = process.exitcode
                    cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
                    outcome = on_death(jobs[0], f"its worker process died ({cause})")
                    if len(jobs) > 1:
                        waiting.appendleft(jobs)
                yield jobs.popleft(), outcome
    finally:
        for process, _ in running.values():
            process.kill()
            process.join()

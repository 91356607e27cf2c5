"""How every benchmark takes a time."""

import math
import statistics
import time


def measure(run, score=lambda result: math.nan, seconds=0.5):
    """The median time in milliseconds after one warm-up call, and that call's log-likelihood."""
    loglikelihood, times, spent = float(score(run())), [], 0.0
    while spent < seconds or (len(times) < 3 and spent < 10 * seconds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    return statistics.median(times) * 1e3, loglikelihood


def let_threads_sleep():
    """Those of a library spin for a while after its last call, and would slow the next one."""
    time.sleep(0.2)

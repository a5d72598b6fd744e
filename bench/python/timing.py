"""Times an affine call against a peer library's."""

import statistics
import time
from collections.abc import Callable


def compare_timings(
    title: str,
    run_affine: Callable[[], object],
    run_peer: Callable[[], object],
    setup: Callable[[], object] = lambda: None,
) -> None:
    """Alternates the two calls for half a second and at least five rounds, and prints the medians."""
    times: tuple[list[float], list[float]] = [], []
    deadline = time.perf_counter() + 0.5
    while len(times[0]) < 5 or time.perf_counter() < deadline:
        for run, samples in zip((run_affine, run_peer), times, strict=True):
            setup()
            start = time.perf_counter()
            run()
            samples.append(time.perf_counter() - start)
    affine_us, peer_us = (1e6 * statistics.median(samples) for samples in times)
    print(
        f"{title:48} affine {affine_us:9.1f} us   peer {peer_us:9.1f} us   {peer_us / affine_us:5.2f}x",
        flush=True,
    )

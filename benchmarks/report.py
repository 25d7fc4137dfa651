"""Size, time and memory of the report on a large run of random data, alone and beside itself. Linux only.

Run it from the repository's root as `python -m benchmarks.report`.
"""

import multiprocessing
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.large_run import large_folder
from polymoe.report.page import write_report


def measure(folders):
    started = time.perf_counter()
    size = write_report(folders).stat().st_size
    return size, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    fresh_processes = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, fresh_processes as pool:
        first = pool.submit(large_folder, Path(name, "first")).result()
        for folders in ([first], [first, shutil.copytree(first, Path(name, "second"))]):
            size, seconds, peak = pool.submit(measure, folders).result()
            print(f"Runs: {len(folders)}. {size / 1e6:.1f} MB in {seconds:.0f} s, with {peak / 1e9:.1f} GB of memory")


if __name__ == "__main__":
    main()

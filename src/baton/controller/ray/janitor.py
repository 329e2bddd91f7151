"""Clear up after an embedded cluster, however its driver ends: `python janitor.py FOLDER`.

Ray's agents outlive a killed driver by a minute or more. The driver writes the pids of the
cluster's processes to this one's input, which the kernel closes when the driver is gone.
"""

import shutil
import sys
from contextlib import suppress

import psutil


def main(folder: str) -> None:
    processes = []
    while line := sys.stdin.readline().strip():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(line))
            processes += [process, *process.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # also raised where the pid has been reused
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])

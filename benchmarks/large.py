"""The time and private memory of magna-scale's commands, under a limit on that memory. It needs Linux.

    python benchmarks/large.py LIMIT_GB COMMAND [FLAGS...]

The limit is that of `ulimit -d`, which counts all private, writable memory that the process has mapped. The peak is
what it had resident of that, sampled ten times a second. Mapped files are left to the page cache.
"""

import re
import resource
import subprocess
import sys
import time
from pathlib import Path


def main(gigabytes: str, *arguments: str) -> None:
    limit = int(float(gigabytes) * 1e9)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    start, peak = time.monotonic(), 0
    child = subprocess.Popen([sys.executable, "-m", "magna_scale", *arguments])
    while child.poll() is None:
        for kibibytes in re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            peak = max(peak, 1024 * int(kibibytes))
        time.sleep(0.1)
    if child.returncode:
        sys.exit(f"{arguments[0]} failed.")
    seconds, usage = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    traffic = f"{512 * usage.ru_inblock / 1e9:.1f} GB read from disk"
    print(f"{arguments[0]}: {seconds:.0f} s, {peak / 1e9:.2f} GB private, {traffic}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else print(__doc__)

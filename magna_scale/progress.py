"""Progress bars for work that may take minutes."""

import sys

from tqdm import tqdm

QUIET_SECONDS = 3  # work that is over by then shows nothing
LOG_SECONDS = 30  # between updates, where each stays in a log file


def progress_bar(title: str, total: float, unit: str = "", shown: bool = True) -> tqdm:
    """Without a ``unit``, it shows only the share that is done and the time."""
    interval = 0.5 if sys.stderr.isatty() else LOG_SECONDS
    layout = None if unit else "{l_bar}{bar}| [{elapsed}<{remaining}]"
    timing = {"delay": QUIET_SECONDS, "mininterval": interval, "maxinterval": 2 * LOG_SECONDS, "smoothing": 0}
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, bar_format=layout, disable=not shown, **timing)  # type: ignore[call-overload]


def duration(seconds: float) -> str:
    if seconds < 50:
        return "under a minute"
    return f"about {round(seconds / 60)} min" if seconds < 7200 else f"about {seconds / 3600:.1f} hours"

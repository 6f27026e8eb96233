"""Fetching a file over HTTP: with a progress bar, resumably, and under its name only when whole."""

import http.client
import ssl
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

from tqdm import tqdm

from magna_scale.errors import InputError
from magna_scale.files import check_space

ATTEMPTS = 3  # in a row that get no further
TIMEOUT_SECONDS = 30
BLOCK_BYTES = 1 << 20
NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError)


def download(url: str, path: Path, remedy: str) -> None:
    """Fetch ``url`` to ``path``. What an interrupted transfer got stays in ``path.part``, to be continued."""
    partial = path.with_name(f"{path.name}.part")
    furthest = _size(partial)
    failures = 0
    while True:
        try:
            _transfer(url, partial)
            break
        except NETWORK_ERRORS as error:
            failures = 0 if _size(partial) > furthest else failures + 1
            furthest = max(furthest, _size(partial))
            if failures == ATTEMPTS or not furthest:
                reason = getattr(error, "reason", None) or error
                raise InputError(f"Cannot download {path.name} ({reason}). {remedy}") from error
    partial.replace(path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _transfer(url: str, partial: Path) -> None:
    have = _size(partial)
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial.unlink(missing_ok=True)
        raise
    with response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            have = 0
        total = None if response.length is None else have + response.length
        check_space(partial.parent, response.length or 0, f"Downloading {partial.stem}", "Free that much space there.")
        bar = tqdm(desc=partial.stem, total=total, initial=have, unit="B", unit_scale=True)
        with bar, partial.open("ab" if have else "wb") as file:
            while block := _next_block(response):
                bar.update(file.write(block))
    if total is not None and _size(partial) < total:
        raise ConnectionError(f"the transfer broke off at {_size(partial)} of {total} bytes")


def _next_block(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read1(BLOCK_BYTES)
    except OSError as error:  # such as a lost route, which must not be taken for the disk's error
        raise ConnectionError(str(error)) from error

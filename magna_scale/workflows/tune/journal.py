"""Optuna's journal file, read so that a write which broke off costs only its own record."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from magna_scale.errors import InputError
from magna_scale.files import writing

RECORD_START = b'{"op_code":'  # within a record's own texts, the quotes are escaped
REMEDY = "Free some space, and the same command continues the search."


class Journal(JournalFileBackend):
    """A full disk or a dead node leaves half a record, and the next one is appended to it on the same line.

    Nothing depends on the half record, since its writer got no further. So each line counts as its last record.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), JournalFileOpenLock(str(path)))
        self.path = path
        self._records: list[dict[str, Any]] = []
        self._bytes_read = 0

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._records.append(self._last_record(line))
            self._bytes_read += len(line) + 1
        return iter(self._records[log_number_from:])

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self.path, REMEDY):
            super().append_logs(logs)

    def _last_record(self, line: bytes) -> dict[str, Any]:
        try:
            return json.loads(RECORD_START + line.rpartition(RECORD_START)[2])
        except ValueError as error:
            raise InputError(
                f"{self.path} is damaged in line {len(self._records) + 1}. Restore it, or give another --out."
            ) from error

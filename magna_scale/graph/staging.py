"""Copying a store to a machine's own disk."""

import logging
import shutil
from pathlib import Path

from magna_scale.errors import InputError
from magna_scale.files import atomic, check_space, one_builder, writing
from magna_scale.graph.store import MANIFEST, Store

log = logging.getLogger(__name__)


def staged(store: Store, stage_dir: Path) -> Store:
    """A copy of ``store`` on a node's own disk. The first process of the node makes it, and later jobs reuse it."""
    path = stage_dir / f"{store.path.name}-{store.fingerprint[:12]}"
    if not path.exists():
        remedy = "Set data.stage_dir to a writable folder with enough space."
        with writing(path, remedy), one_builder(path):
            if not path.exists():
                log.info("Copying the store to %s", path)
                check_space(stage_dir, store.num_bytes, "The store's copy", remedy)
                with atomic(path) as temporary:
                    temporary.mkdir()
                    for file in sorted(store.path.iterdir(), key=lambda each: each.name == MANIFEST):  # as written
                        shutil.copyfile(file, temporary / file.name)
                    _verify_copy(temporary, store)
    return Store(path, store.store_dir)


def _verify_copy(copy: Path, original: Store) -> None:
    try:
        Store(copy).verify()
    except InputError as error:
        original.verify()
        raise InputError(
            f"The copy of {original.path} in {copy.parent} came out damaged, and was removed. "
            "Run this again, or set data.stage_dir to another disk."
        ) from error

"""Writing a checkpoint whole or not at all."""

import io
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from magna_scale.files import atomic, writing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer passes over a PermissionError, and copies from /tmp onto the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        remedy = "Any earlier checkpoint is whole; free some space, and run the same command to continue."
        with writing(Path(path), remedy), atomic(Path(path)) as temporary:
            temporary.write_bytes(buffer.getbuffer())

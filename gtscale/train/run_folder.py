"""The files of a run: config.yaml, metrics.jsonl, summary.json and best.safetensors."""

import json
import re
from hashlib import sha256
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from gtscale.config import Config, dump_config
from gtscale.errors import UserError

FORMAT_VERSION = 1


def default_folder(config: Config, name: str) -> Path:
    """A folder for each distinct job, so that the same command finds its own again. More epochs are the same job."""
    digest = sha256(config.model_dump_json(exclude={"train": {"epochs"}}).encode()).hexdigest()[:8]
    return Path("runs") / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)}-{digest}"


class RunFolder:
    """Only the leading rank writes."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path
        if (path / "metrics.jsonl").exists():
            raise UserError(f"{path} holds an earlier run: choose another with output=FOLDER")
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._replace("config.yaml", dump_config(config).encode())
        except OSError as error:
            raise UserError(
                f"cannot write to {path} ({error.strerror}): choose another with output=FOLDER"
            ) from error

    def log(self, record: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")

    def save_best(self, model: nn.Module, epoch: int, fingerprint: str) -> None:
        weights = {name: x.detach().cpu().contiguous().clone() for name, x in model.state_dict().items()}
        about = {"format_version": str(FORMAT_VERSION), "epoch": str(epoch), "graph": fingerprint}
        self._replace("best.safetensors", save(weights, about))

    def save_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION} | summary, indent=2) + "\n"
        self._replace("summary.json", text.encode())

    def _replace(self, name: str, content: bytes) -> None:
        """A reader sees the old file or the new one, never a part."""
        partial = self.path / f".{name}.partial"
        partial.write_bytes(content)
        partial.replace(self.path / name)

"""Identifies one version of a text model, and caches its embeddings on disk."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from auxbench.errors import AuxbenchError
from auxbench.model.nn.device import Device, run_in_float32
from auxbench.model.nn.hub.download import WEIGHTS_FILES, WEIGHTS_SHARD_PATTERN, ModelSnapshot, wrap_load_errors
from auxbench.model.nn.hub.prompts import make_prompt
from auxbench.model.nn.hub.text_models import TEXT_CONFIG_FILES, EmbedText, load_text_model
from auxbench.runtime.progress import Progress, log
from auxbench.storage.files import (
    compute_fingerprint,
    compute_sha256,
    get_cache_directory,
    get_stat_signature,
    write_atomically,
)

DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_SENTENCE_CHANNELS = 384
_LOAD_HINT = (
    "A text model must be CLIP, SigLIP or a sentence-transformers encoder, with safetensors weights. Without network "
    "access, use a directory that contains one."
)


@dataclass(frozen=True)
class TextEncoder:
    """A reference to a text model, which is loaded only to embed a text that is not cached.

    The field names are stored in checkpoints and results.

    Attributes:
        name: A hub ID, or the absolute path of a directory.
        revision: The hub's commit hash, or None for a directory.
        checksum: A hash of the directory's files, or None for a hub model.
        shares_image_space: Whether its embeddings can be compared with the features of the backbone in use.
    """

    name: str
    revision: str | None
    checksum: str | None
    shares_image_space: bool = False

    @classmethod
    def from_snapshot(cls, snapshot: ModelSnapshot, shares_image_space: bool = False) -> TextEncoder:
        """Return a reference to the text model in `snapshot`."""
        if snapshot.revision:
            return cls(snapshot.name, snapshot.revision, None, shares_image_space)
        directory = snapshot.directory.resolve()
        return cls(str(directory), None, _compute_directory_checksum(directory), shares_image_space)

    @property
    def fingerprint(self) -> str:
        """Identifies the embeddings. It does not depend on the location of a directory."""
        return compute_fingerprint(self.checksum or [self.name, self.revision])

    def to_json(self) -> dict[str, Any]:
        """Return the fields, from which `TextEncoder(**fields)` rebuilds it."""
        return asdict(self)

    def embed_class_names(self, names: Sequence[str], device: Device | None = None) -> Tensor:
        """Like `embed_texts`, for the prompt of each class or directory name in `names`."""
        return self.embed_texts([make_prompt(name) for name in names], device)

    @run_in_float32
    def embed_texts(self, texts: Sequence[str], device: Device | None = None) -> Tensor:
        """Return the unit embeddings of at least one of `texts`, as float32 [text, channel] on the CPU.

        Uncached texts are embedded on `device`, by default the CPU.

        Raises:
            AuxbenchError: The model cannot be loaded, or its directory has changed.
        """
        embeddings = {text: self._read_cached_embedding(text) for text in texts}
        if missing_texts := [text for text, embedding in embeddings.items() if embedding is None]:
            log.info("Loading the text model of %s", self.name)
            with wrap_load_errors(f"the text model of {self.name}", _LOAD_HINT):
                embed_text = self._load_model(device or Device("cpu"))
                with Progress("Embedding", len(missing_texts), "texts") as progress, torch.no_grad():
                    # One text at a time, so that rounding does not depend on which others were cached.
                    for text in missing_texts:
                        embeddings[text] = functional.normalize(embed_text(text), dim=0).cpu()
                        progress.advance()
            for text in missing_texts:
                with write_atomically(self._get_cache_path(text)) as partial_path:
                    partial_path.write_bytes(safetensors.torch.save({"embedding": embeddings[text]}))
        return torch.stack([embeddings[text] for text in texts])

    def check_model(self) -> None:
        """Raise `AuxbenchError` unless the model can embed a text. After one success, the cache answers."""
        self.embed_class_names(["class"])

    def _get_cache_path(self, text: str) -> Path:
        return get_cache_directory() / "text" / self.fingerprint / f"{compute_fingerprint(text)}.safetensors"

    def _read_cached_embedding(self, text: str) -> Any:
        with suppress(OSError, safetensors.SafetensorError):
            return safetensors.torch.load(self._get_cache_path(text).read_bytes())["embedding"]
        return None

    def _load_model(self, device: Device) -> EmbedText:
        if not self.revision and _compute_directory_checksum(Path(self.name)) != self.checksum:
            raise AuxbenchError(
                f"The model directory {self.name} is missing, or has changed since it was first used. Restore it, or "
                "train or fit again with its current content."
            )
        return load_text_model(ModelSnapshot.fetch_configs(self.name, self.revision), device.torch)


def resolve_text_encoder(name: str | None, default: TextEncoder | None) -> TextEncoder:
    """Return the current version of the text model `name`, a hub ID or a directory. No weights are loaded.

    `default` is the backbone's text tower, or the encoder of a trained method. It is returned if `name` is None or is
    its hub ID, and `name` may be a copy of its directory. Without either, the model is `DEFAULT_SENTENCE_MODEL`.
    """
    if default and (not name or (default.revision and name == default.name)):
        return default
    name = name or DEFAULT_SENTENCE_MODEL
    with wrap_load_errors(f"the text model {name}", _LOAD_HINT):
        path = Path(name).expanduser()
        snapshot = ModelSnapshot(name, path, None) if path.is_dir() else _fetch_latest_snapshot(name)
        if not (snapshot.directory / "config.json").is_file():
            raise ValueError("it has no config.json")
        encoder = TextEncoder.from_snapshot(snapshot)
    return replace(default, name=encoder.name) if default and default.fingerprint == encoder.fingerprint else encoder


@cache
def _fetch_latest_snapshot(name: str) -> ModelSnapshot:
    return ModelSnapshot.fetch_configs(name)


def _compute_directory_checksum(directory: Path) -> str:
    patterns = ["config.json", *TEXT_CONFIG_FILES, *WEIGHTS_FILES, WEIGHTS_SHARD_PATTERN]
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    return compute_fingerprint([_compute_file_checksum(path, *get_stat_signature(path)) for path in paths])


@cache
def _compute_file_checksum(path: Path, *stat_signature: int) -> str:
    return compute_sha256(path)

"""Downloads a model's files from the Hugging Face hub, and loads its weights.

transformers is given only the resulting directory. Given a hub ID without safetensors weights, it may call the hub's
conversion service, which opens a pull request in that repository.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
lazy import huggingface_hub
lazy import safetensors
lazy import transformers
lazy from huggingface_hub import errors as hub_errors

from auxbench.errors import AuxbenchError, get_first_line

CONFIG_FILES = ["config.json", "preprocessor_config.json", "processor_config.json"]
WEIGHTS_FILES = ["model.safetensors", "model.safetensors.index.json"]
WEIGHTS_SHARD_PATTERN = "model-*-of-*.safetensors"


@dataclass(frozen=True)
class ModelSnapshot:
    """The files of the model `name` in `directory`. `revision` is the hub's commit hash, or None for a local model."""

    name: str
    directory: Path
    revision: str | None

    @classmethod
    def fetch_configs(cls, name: str, revision: str | None = None) -> Self:
        """Download the configs of `name`, a hub ID or a directory, so that it can be refused before its weights are."""
        if not revision and Path(name).is_dir():
            return cls(name, Path(name), None)
        directory = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=CONFIG_FILES))
        return cls(name, directory, directory.name)

    def fetch_files(self, patterns: list[str]) -> None:
        """Download the files of this revision that match `patterns` into `directory`."""
        if self.revision:
            huggingface_hub.snapshot_download(self.name, revision=self.revision, allow_patterns=patterns)

    def fetch_weights(self) -> None:
        """Download the weights into `directory`. Raise `ValueError` if there are none in safetensors format."""
        self.fetch_files([*WEIGHTS_FILES, WEIGHTS_SHARD_PATTERN])
        if not any((self.directory / filename).is_file() for filename in WEIGHTS_FILES):
            raise ValueError(
                "it has no model.safetensors, and pickled weights such as pytorch_model.bin are not read. If you trust "
                "them, convert them with transformers' save_pretrained() and pass that directory"
            )


@contextmanager
def wrap_load_errors(subject: str, hint: str) -> Iterator[None]:
    """Silence transformers, and convert a failure to load `subject` to an `AuxbenchError` that ends with `hint`."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except (
        OSError,
        ValueError,
        ImportError,
        TypeError,
        AttributeError,
        RuntimeError,
        safetensors.SafetensorError,
        hub_errors.StrictDataclassError,
    ) as error:
        raise AuxbenchError(f"Cannot load {subject}: {summarize_error(error)}. {hint}") from error


def summarize_error(error: Exception) -> str:
    """Return the message of an `error` from transformers or the hub as one line."""
    if isinstance(error, hub_errors.StrictDataclassError):  # its first line names only the field
        return " ".join(str(error).split())
    return get_first_line(error, 700).partition(". You can install")[0]


def load_weights(snapshot: ModelSnapshot, model_class: Any, config: Any) -> Any:
    """Download the weights of `snapshot`, and return a float32 `model_class` for `config`, in evaluation mode.

    Raises:
        ValueError: The model needs a weight that the files lack.
    """
    snapshot.fetch_weights()
    # These may name a hub repository, whose code transformers would download and run.
    config._attn_implementation = config._experts_implementation = None
    with torch.random.fork_rng([]):
        # A pooler that the checkpoint lacks is unused or is a plain layer norm, but the checksum must be stable.
        torch.default_generator.manual_seed(0)
        model, loading_info = model_class.from_pretrained(
            snapshot.directory, config=config, use_safetensors=True, output_loading_info=True, dtype=torch.float32
        )
    if required_keys := sorted(key for key in loading_info["missing_keys"] if "pooler." not in key):
        raise ValueError(f"the checkpoint has no weights for {required_keys[0]}")
    return model.eval()

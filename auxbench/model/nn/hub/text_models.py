"""Runs a transformers text model: the text tower of CLIP or SigLIP, or a sentence-transformers model."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
lazy import transformers

from auxbench.model.nn.hub.download import ModelSnapshot, load_weights

TOKENIZER_FILE = "tokenizer.json"
TEXT_CONFIG_FILES = [
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "modules.json",
    "1_Pooling/config.json",
]
DUAL_ENCODER_TYPES = ("clip", "siglip")  # SigLIP 2 at a fixed resolution has the model_type `siglip` too
SENTENCE_MODULE_TYPES = ("Transformer", "Pooling", "Normalize")
MAX_SENTENCE_TOKENS = 128

type EmbedText = Callable[[str], Tensor]


def load_text_model(snapshot: ModelSnapshot, device: torch.device) -> EmbedText:
    """Load the text model of `snapshot` on `device`, and return a function from a text to its embedding, [channel].

    The weights are memory-mapped, so on a CPU the image tower and unused rows of the vocabulary are never read.

    Raises:
        ValueError: The model is not supported, or lacks a file.
    """
    snapshot.fetch_files(TEXT_CONFIG_FILES)
    config = transformers.AutoConfig.from_pretrained(snapshot.directory, trust_remote_code=False)
    if config.model_type == "clip":
        config.text_config.projection_dim = config.projection_dim
        model_class, config, embed = transformers.CLIPTextModelWithProjection, config.text_config, _embed_with_clip
    elif config.model_type == "siglip":
        model_class, config, embed = transformers.SiglipTextModel, config.text_config, _embed_with_siglip
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_encoder_decoder", False):
        model_class = transformers.MODEL_MAPPING[type(config)]
        embed = _embed_class_token if _read_pooling_mode(snapshot.directory) == "cls" else _embed_token_mean
    else:
        raise ValueError(f"its model_type {config.model_type!r} is neither CLIP, SigLIP nor a BERT-like encoder")
    tokenizer = _load_tokenizer(snapshot.directory)
    return partial(embed, load_weights(snapshot, model_class, config).to(device), tokenizer)


def _load_tokenizer(directory: Path) -> Any:
    if not (directory / TOKENIZER_FILE).is_file():
        raise ValueError(f"it has no {TOKENIZER_FILE}")
    try:
        # The generic class needs no sentencepiece, and ignores any code that the tokenizer's config names.
        return transformers.PreTrainedTokenizerFast.from_pretrained(directory, padding_side="right")
    except Exception as error:  # the tokenizers library raises no subclass
        raise ValueError(f"its tokenizer files are corrupt ({error})") from error


def _read_pooling_mode(directory: Path) -> str:
    """Return `mean` or `cls`, as the sentence-transformers files in `directory` specify. The default is `mean`."""
    modules_path, pooling_path = directory / "modules.json", directory / "1_Pooling/config.json"
    for module in json.loads(modules_path.read_bytes()) if modules_path.exists() else []:
        if (module_type := module.get("type", "").rpartition(".")[2]) not in SENTENCE_MODULE_TYPES:
            raise ValueError(f"its sentence-transformers module {module_type!r} is not supported")
    options = json.loads(pooling_path.read_bytes()) if pooling_path.exists() else {}
    modes = [value if key == "pooling_mode" else key for key, value in options.items() if "_mode" in key and value]
    match modes:
        case [] | ["mean" | "pooling_mode_mean_tokens"]:
            return "mean"
        case ["cls" | "pooling_mode_cls_token"]:
            return "cls"
    raise ValueError(f"its pooling {modes} is neither the token mean nor the class token")


def _run_text_model(model: Any, tokenizer: Any, text: str, padding: str | bool = False, max_length: int = 0) -> Any:
    max_length = max_length or model.config.max_position_embeddings
    tokens = tokenizer(text, padding=padding, truncation=True, max_length=max_length, return_tensors="pt")
    return model(input_ids=tokens["input_ids"].to(model.device))


def _embed_with_clip(model: Any, tokenizer: Any, text: str) -> Tensor:
    embedding: Tensor = _run_text_model(model, tokenizer, text).text_embeds[0]
    return embedding


def _embed_with_siglip(model: Any, tokenizer: Any, text: str) -> Tensor:
    # It was trained on lower-case text, padded to the full length with no attention mask, and pools the last position.
    embedding: Tensor = _run_text_model(model, tokenizer, text.lower(), padding="max_length").pooler_output[0]
    return embedding


def _compute_token_states(model: Any, tokenizer: Any, text: str) -> Tensor:
    states: Tensor = _run_text_model(model, tokenizer, text, max_length=MAX_SENTENCE_TOKENS).last_hidden_state[0]
    return states


def _embed_class_token(model: Any, tokenizer: Any, text: str) -> Tensor:
    return _compute_token_states(model, tokenizer, text)[0]


def _embed_token_mean(model: Any, tokenizer: Any, text: str) -> Tensor:
    return _compute_token_states(model, tokenizer, text).mean(dim=0)

"""Compares the size of the stored images with the input of a Hugging Face backbone."""

from collections.abc import Mapping
from typing import Any

from auxbench.runtime.progress import log
from auxbench.shards.read import Shards


def warn_if_upscaled(checkpoint_metadata: Mapping[str, Any], shards: Shards) -> None:
    """Logs a warning if the backbone with `checkpoint_metadata` is a hub model that upscales the images of `shards`."""
    hub_metadata = checkpoint_metadata.get("hub")
    if hub_metadata and shards.image_size < (size := hub_metadata.get("resize_size", hub_metadata["size"])):
        log.warning(
            "%s upscales the %s-pixel images of these shards to %s pixels. If the source images are larger, run `%s` "
            "to keep their detail.",
            checkpoint_metadata["backbone"],
            shards.image_size,
            size,
            shards.format_shard_command("--size", size),
        )

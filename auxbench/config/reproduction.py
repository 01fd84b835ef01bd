"""The config of `reproduce`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from auxbench.config.common import DeviceOption
from auxbench.config.options import Option
from auxbench.config.validation import ValidatedConfig
from auxbench.storage.remote_path import PathOrUrl


@dataclass(frozen=True, kw_only=True)
class ReproduceConfig(ValidatedConfig):
    """Options of `reproduce`. A result file has every setting, so these only name files and code that it used."""

    result: Annotated[Path, Option("The result file.", path_kind="existing", is_positional=True, metavar="RESULT")]
    images: Annotated[
        PathOrUrl | None, Option("Path or URL of the benchmark's images, if the workspace lacks its shards.")
    ] = None
    aux: Annotated[tuple[PathOrUrl, ...], Option("Path or URL of an auxiliary pool of the benchmark.")] = ()
    source_images: Annotated[PathOrUrl | None, Option("Like --images, for the benchmark of `eval --trained-on`.")] = (
        None
    )
    source_aux: Annotated[tuple[PathOrUrl, ...], Option("Like --aux, for the benchmark of `eval --trained-on`.")] = ()
    classes: Annotated[
        Path | None, Option("Classes of a custom benchmark, for a result of release 0.2.0.", path_kind="existing")
    ] = None
    vectors: Annotated[
        Path | None, Option("NumberBatch text file to use instead of downloading one.", path_kind="existing")
    ] = None
    method: Annotated[str | None, Option("The file or module of the result's custom method.", metavar="FILE.py")] = None
    backbone: Annotated[
        str | None, Option("The result's custom backbone file, model directory or imported checkpoint.", metavar="PATH")
    ] = None
    objective: Annotated[str | None, Option("The file of the result's custom objective.", metavar="FILE.py")] = None
    text_model: Annotated[str | None, Option("The directory of the result's text model.", metavar="PATH")] = None
    checkpoint: Annotated[
        str | None, Option("Weights to evaluate instead of training, as in `eval`.", metavar="PATH|ID")
    ] = None
    features: Annotated[Path | None, Option("The result's --features file.", path_kind="existing")] = None
    predictions: Annotated[Path | None, Option("The result's --predictions file.", path_kind="existing")] = None
    replay: Annotated[Path | None, Option("The result's --replay file.", path_kind="existing")] = None
    device: DeviceOption = None

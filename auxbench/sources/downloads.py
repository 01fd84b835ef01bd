"""The `download` command: mirrors of the public data sets, and instructions for those that require an account."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from auxbench.errors import AuxbenchError, make_unknown_name_error
lazy from auxbench.datasets.tables import read_class_rows
lazy from auxbench.runtime.progress import log
lazy from auxbench.sources.class_source import ScanOptions
lazy from auxbench.sources.layouts import tiered_arrays
lazy from auxbench.sources.tree import DiskFile, InMemoryDirectory
lazy from auxbench.storage.download import DownloadError, download_file, get_partial_path, resolve_url
lazy from auxbench.storage.files import lock_path
lazy from auxbench.workspace import Workspace

STAGING_DIRECTORY = ".incomplete"  # hidden, so that no command reads part of a data set
_TIERED_PREFIX = "tiered-imagenet-"


@dataclass(frozen=True)
class DownloadSpec:
    """A file to download from `url` and save as `file_name`. `checksum` is `<algorithm>:<hex digest>`, if known."""

    file_name: str
    url: str
    checksum: str | None


@dataclass(frozen=True)
class Mirror:
    """One complete copy of a data set. The mirrors of a data set may have different files.

    Attributes:
        files: An archive, or several files that are read as a directory.
        validate: Checks the files that have no checksum. It takes each file's path by name, and raises AuxbenchError.
    """

    files: tuple[DownloadSpec, ...]
    validate: Callable[[Mapping[str, Path]], None] | None = None


def _make_google_drive_url(file_id: str) -> str:
    return f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t"


def _list_archive_mirrors(file_name: str, checksum: str, *urls: str) -> list[Mirror]:
    return [Mirror((DownloadSpec(file_name, url, checksum),)) for url in urls]


def _list_zenodo_files(prefix: str, checksums_by_suffix: Mapping[str, str | None]) -> tuple[DownloadSpec, ...]:
    """Returns files of the Zenodo record from which learn2learn downloads."""
    return tuple(
        DownloadSpec(prefix + suffix, f"https://zenodo.org/record/7978538/files/{prefix}{suffix}", checksum)
        for suffix, checksum in checksums_by_suffix.items()
    )


def _validate_tiered_labels(paths_by_name: Mapping[str, Path]) -> None:
    """Checks that the labels of each split name exactly the classes of the packaged split."""
    directory = InMemoryDirectory("tiered", {name: DiskFile.from_path(path) for name, path in paths_by_name.items()})
    for archive in tiered_arrays.detect_layout(directory, "", ScanOptions()):
        split = archive.relative_path.removeprefix(_TIERED_PREFIX).partition("_")[0]
        expected_wnids = {row["name"] for row in read_class_rows("tiered") if row["split"] == split}
        scratch_directory = paths_by_name[archive.relative_path].parent
        if archive.count_images(scratch_directory).keys() != expected_wnids:
            raise AuxbenchError(f"The {split} labels do not name the {len(expected_wnids)} classes of that split.")


_CIFAR100_MIRRORS = _list_archive_mirrors(
    "cifar-100-python.tar.gz",
    "md5:eb9058c3a382ffc7106e4002c42a8d85",
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
)
_ZENODO_MINI_CHECKSUMS = {
    "train.pkl": "md5:ee4e80dc7b716f3ceec891d199b5277a",
    "validation.pkl": "md5:c1145a80890b88d54a67d6e0022d53a5",
    "test.pkl": "md5:389b6c59d348b2e1ae9610f00a5e6724",
}
_ZENODO_TIERED_CHECKSUMS = {
    **dict.fromkeys(["class_names.txt", "synsets.txt", "train_labels.pkl", "val_labels.pkl", "test_labels.pkl"]),
    "train_images_png.pkl": "md5:e1a48fcfa1c8b3a0b402a19ba892adfb",
    "val_images_png.pkl": "md5:6162949244106b348e24264057f5b66e",
    "test_images_png.pkl": "md5:4d9b27d03460a3b2c525c249655ae501",
}
_OMNIGLOT_URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_OMNIGLOT_CHECKSUMS = {
    "images_background.zip": "md5:68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation.zip": "md5:6b91aef0f799c5bb55b94e3f2daec811",
}
DOWNLOADS: dict[str, list[Mirror]] = {  # in the order in which they are tried
    "cifar-fs": _CIFAR100_MIRRORS,
    "fc100": _CIFAR100_MIRRORS,
    "mini": [
        *_list_archive_mirrors(
            "mini-imagenet.tar.gz",
            "md5:b38f1eb4251fb9459ecc8e7febf9b2eb",
            _make_google_drive_url("16V_ZlkW4SsnNDtnGmaBRq2OoPmUOc5mY"),
        ),
        Mirror(_list_zenodo_files("mini-imagenet-cache-", _ZENODO_MINI_CHECKSUMS)),
    ],
    "tiered": [
        Mirror(_list_zenodo_files(_TIERED_PREFIX, _ZENODO_TIERED_CHECKSUMS), _validate_tiered_labels),
        *_list_archive_mirrors(
            "tiered-imagenet.tar",
            "md5:e07e811b9f29362d159a9edd0d838c62",
            _make_google_drive_url("1g1aIDy2Ar_MViF2gDXFYDBTR-HYecV07"),  # the original, reported dead since 2023
        ),
    ],
    "tiny-imagenet": _list_archive_mirrors(
        "tiny-imagenet-200.zip",
        "md5:90528d7ca1a48142e341f4ef8d21d0de",
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    ),
    "cub": _list_archive_mirrors(
        "CUB_200_2011.tgz",
        "sha256:0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        _make_google_drive_url("1hbzc_P1FuxMkcabkgn9ZKinBwW683j45"),
    ),
    "omniglot": [
        Mirror(tuple(DownloadSpec(name, f"{_OMNIGLOT_URL}/{name}", md5) for name, md5 in _OMNIGLOT_CHECKSUMS.items()))
    ],
}
GATED_DATASETS = {
    "imagenet22k": "winter21_whole.tar.gz (1.1 TB, MD5 ab313ce03179fd803a401b02c651c0a2), and pass it as --aux",
    "imagenet21k-p": "imagenet21k_resized.tar.gz (about 280 GB), and pass it as --aux",
    "ilsvrc": "ILSVRC2012_img_train.tar (148 GB, MD5 1d675b47d978889d74fa0da5fadfb00e), and pass it as --images",
}


def download_dataset(workspace: Workspace, name: str) -> Path:
    """Downloads the data set `name` to `data/<name>` in `workspace`, where `shard` looks by default.

    Returns:
        The path of the downloaded archive, or that directory if the mirror has several files.

    Raises:
        AuxbenchError: The data set is unknown or requires an account, or every mirror failed.
    """
    if name in GATED_DATASETS:
        raise AuxbenchError(
            f"{name} requires an account. Accept the terms at https://image-net.org/download, download "
            f"{GATED_DATASETS[name]}. There is no need to extract it."
        )
    if name not in DOWNLOADS:
        raise make_unknown_name_error("data set", name, [*DOWNLOADS, *GATED_DATASETS])
    directory = workspace.root / "data" / name
    mirrors_by_urls = {  # AUXBENCH_MIRROR can give several mirrors the same URLs
        tuple(resolve_url(file.url, file.file_name) for file in mirror.files): mirror for mirror in DOWNLOADS[name]
    }
    failures: list[str] = []
    with lock_path(directory / ".download.lock"):
        # A mirror whose files are already in the directory goes first, so that the data set is never there twice.
        for mirror in sorted(mirrors_by_urls.values(), key=lambda mirror: not _has_files(directory, mirror)):
            if failures:
                log.warning("%s Trying the next mirror.", failures[-1])
            try:
                path = _download_mirror(mirror, directory)
            except DownloadError as error:
                failures.append(str(error))
            else:
                _remove_incomplete_downloads(directory, DOWNLOADS[name])
                return path
    file_lists = dict.fromkeys(", ".join(file.file_name for file in mirror.files) for mirror in DOWNLOADS[name])
    hint = f"Run the command again to resume, or download manually to {directory}: {'; or '.join(file_lists)}."
    raise AuxbenchError("\n".join([*failures, hint]))


def _has_files(directory: Path, mirror: Mirror) -> bool:
    return any((directory / file.file_name).exists() for file in mirror.files)


def _download_mirror(mirror: Mirror, directory: Path) -> Path:
    """Downloads the missing files of `mirror`, which appear in `directory` only when all are complete and valid."""
    if len(mirror.files) == 1:
        [file] = mirror.files
        return download_file(file.url, directory / file.file_name, file.checksum)
    staging_directory = directory / STAGING_DIRECTORY
    paths_by_name = {}
    for file in mirror.files:
        parent = directory if (directory / file.file_name).exists() else staging_directory
        paths_by_name[file.file_name] = download_file(file.url, parent / file.file_name, file.checksum)
    if mirror.validate:
        try:
            mirror.validate(paths_by_name)
        except AuxbenchError as error:
            unverified_paths = [paths_by_name[file.file_name] for file in mirror.files if file.checksum is None]
            if existing_names := [path.name for path in unverified_paths if path.parent == directory]:
                raise AuxbenchError(f"{error} Move or delete {', '.join(existing_names)} in {directory}.") from error
            for path in unverified_paths:
                path.unlink()
            raise DownloadError(f"The downloaded files that have no checksum were discarded. {error}") from error
    for file_name, path in paths_by_name.items():
        path.replace(directory / file_name)
    return directory


def _remove_incomplete_downloads(directory: Path, mirrors: list[Mirror]) -> None:
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
    for mirror in mirrors:
        for file in mirror.files:
            get_partial_path(directory / file.file_name).unlink(missing_ok=True)

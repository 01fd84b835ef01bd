"""The directory that commands write to, and the state that `auxbench.toml` persists between commands."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import tomli_w

from auxbench.errors import AuxbenchError, UsageError, format_truncated_list
from auxbench.storage.files import FORMAT_VERSION, check_format_version, lock_path, wrap_read_errors, write_atomically
from auxbench.storage.remote_path import PathOrUrl, RemotePath, parse_location


def check_benchmark_name(name: str) -> str:
    """Returns `name` if it is a valid benchmark name, and raises `UsageError` otherwise."""
    if not re.fullmatch(r"\w[\w.-]{0,79}", name) or name == "published":
        raise UsageError(
            f"Invalid benchmark name {name!r}. Use up to 80 letters, digits, '.', '_' and '-', and do not start with "
            "'.' or '-'. The name 'published' is reserved."
        )
    return name


class Workspace:
    """A directory that contains the manifests, shards, training runs and results of one or more benchmarks.

    Args:
        root: The workspace directory.
        shards: Path or URL to read completed shards from, instead of `<root>/shards`.
    """

    def __init__(self, root: Path | str = ".", shards: PathOrUrl | str | None = None) -> None:
        self.external_shards_location = parse_location(shards).resolve() if shards else None
        self.root = Path(root).expanduser().resolve()
        self.results_directory = self.root / "results"
        self._state_path = self.root / "auxbench.toml"

    def get_manifests_directory(self, name: str) -> Path:
        """Returns the manifests directory of the benchmark `name`."""
        return self.root / "manifests" / check_benchmark_name(name)

    def get_shards_directory(self, name: str) -> Path:
        """Returns the local shards directory of the benchmark `name`."""
        return self.root / "shards" / check_benchmark_name(name)

    def get_shards_location(self, name: str) -> PathOrUrl:
        """Returns the location that shards of the benchmark `name` are read from: external if set, otherwise local."""
        if self.external_shards_location:
            return self.external_shards_location / check_benchmark_name(name)
        return self.get_shards_directory(name)

    def get_runs_directory(self, name: str) -> Path:
        """Returns the directory of the training runs of the benchmark `name`."""
        return self.root / "runs" / check_benchmark_name(name)

    def acquire_lock(self, *name_parts: str) -> AbstractContextManager[None]:
        """Returns a context manager that holds the inter-process lock identified by `name_parts`."""
        return lock_path(self.root / ".locks" / "-".join(name_parts))

    def list_benchmarks(self) -> list[str]:
        """Returns the sorted names of the built benchmarks."""
        return sorted(path.parent.name for path in self.root.glob("manifests/*/benchmark.json"))

    def get_default_benchmark(self) -> str:
        """Returns the name of the most recently built benchmark or, if none is recorded, of the only benchmark.

        Raises:
            AuxbenchError: No default is recorded, and the workspace has no benchmark or more than one.
        """
        if name := self._read_state().get("dataset"):
            return str(name)
        benchmark_names = self.list_benchmarks()
        if len(benchmark_names) == 1:  # manifests/ was copied here without auxbench.toml
            return benchmark_names[0]
        if benchmark_names:
            raise AuxbenchError(
                f"Workspace {self.root} has multiple benchmarks and no default: "
                f"{format_truncated_list(benchmark_names)}. Select one with --dataset."
            )
        raise AuxbenchError(
            f"No benchmark has been built in {self.root}. Run `auxbench build-levels --dataset NAME` first, "
            "or specify another --workspace."
        )

    def get_saved_paths(self, name: str, flag: str) -> list[PathOrUrl]:
        """Returns the paths last saved for `flag` (without dashes, such as "aux") of the benchmark `name`."""
        paths = self._read_state().get("paths", {}).get(name, {}).get(flag, [])
        return [parse_location(path, self.root) for path in ([paths] if isinstance(paths, str) else paths)]

    def get_shard_settings(self, name: str) -> dict[str, Any]:
        """Returns the settings that the last `shard` run of the benchmark `name` saved, or an empty dict."""
        return dict(self._read_state().get("shard", {}).get(name, {}))

    def save_state(
        self,
        name: str,
        *,
        last_built: bool = False,
        cleared_flags: Sequence[str] = (),
        shard_settings: dict[str, Any] | None = None,
        **paths_by_flag: Sequence[PathOrUrl] | PathOrUrl | None,
    ) -> None:
        """Updates `auxbench.toml`.

        Args:
            name: The benchmark name.
            last_built: Whether to make this benchmark the default.
            cleared_flags: The flags whose saved paths are deleted first.
            shard_settings: The settings that replace those of `get_shard_settings`.
            **paths_by_flag: The path or paths to save for each flag. An empty value keeps the saved paths.
        """
        with self.acquire_lock("memory"):
            state = self._read_state()
            state["format_version"] = FORMAT_VERSION
            if last_built:
                state["dataset"] = name
            if shard_settings:
                state.setdefault("shard", {})[name] = shard_settings
            for flag in cleared_flags:
                state.get("paths", {}).get(name, {}).pop(flag, None)
            for flag, paths in paths_by_flag.items():
                if not paths:
                    continue
                saved_paths = state.setdefault("paths", {}).setdefault(name, {})
                if isinstance(paths, PathOrUrl):
                    saved_paths[flag] = self._serialize_path(paths)
                else:
                    saved_paths[flag] = [self._serialize_path(path) for path in paths]
            with write_atomically(self._state_path) as temporary_path:
                temporary_path.write_text(tomli_w.dumps(state), "utf-8")

    def _serialize_path(self, path: PathOrUrl) -> str:
        """Returns `path` as a string. A path inside the workspace is relative, so that the workspace can be moved."""
        if isinstance(path, RemotePath):
            return str(path)
        path = path.resolve()
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _read_state(self) -> dict[str, Any]:
        if not self._state_path.exists():
            return {}
        with wrap_read_errors(self._state_path, "Fix the file, or delete it and pass --dataset and the paths again."):
            state = tomllib.loads(self._state_path.read_text("utf-8-sig"))
            check_format_version(state.get("format_version", FORMAT_VERSION), self._state_path)
        return state

"""`shard --shards`: uploads complete shards to a location that other machines can read."""

import json
from pathlib import Path
from typing import Any

from auxbench.runtime.progress import Progress
from auxbench.shards.index import INFO_FILE
from auxbench.shards.jobs import METADATA_DIRECTORY
from auxbench.shards.stores import StoredFile
from auxbench.storage.files import compute_fingerprint, compute_sha256
from auxbench.storage.remote_path import PathOrUrl, RemotePath, map_concurrently


class ShardUploader:
    """Uploads files from the shards `directory` to `destination`, skipping those that are already there.

    A local log records each uploaded file's checksum, and its size and version at the destination. A file is uploaded
    again only if one of those changes.
    """

    def __init__(self, directory: Path, destination: PathOrUrl) -> None:
        self._directory = directory
        self._log_path = directory / METADATA_DIRECTORY / f"sent-{compute_fingerprint(str(destination))}.log"
        self._destination = (
            destination if isinstance(destination, RemotePath) else RemotePath(f"file://{destination.resolve()}")
        )

    def upload_files(self, entries: list[StoredFile]) -> None:
        """Uploads the `entries` that are missing or changed at the destination, and then `_info.json`."""
        logged_lines = set(self._log_path.read_text().splitlines()) if self._log_path.exists() else set()
        info_entry = StoredFile(INFO_FILE, 0, compute_sha256(self._directory / INFO_FILE))
        pending_entries = [*entries, info_entry]
        if logged_lines:
            current_lines = zip(pending_entries, map_concurrently(self._make_log_line, pending_entries), strict=True)
            pending_entries = [entry for entry, line in current_lines if line not in logged_lines]
        if not pending_entries:
            return
        # Deleting `_info.json` stops other machines from reading the shards until the upload is complete.
        if (info_url := self._destination / INFO_FILE).exists():
            info_url.run_request(lambda file_system, path: file_system.rm_file(path), "write")
        data_entries = [entry for entry in pending_entries if entry.file != INFO_FILE]
        with (
            Progress(f"Uploading to {self._destination}", len(data_entries) + 1, "files") as progress,
            self._log_path.open("a") as log_file,
        ):
            for batch in (data_entries, [info_entry]):
                for line in map_concurrently(self._upload_file, batch):
                    print(line, file=log_file, flush=True)
                    progress.advance()

    def invalidate_files(self, file_names: list[str]) -> None:
        """Removes `file_names` from the log, so that the next upload includes them."""
        if self._log_path.exists():
            lines = self._log_path.read_text().splitlines(keepends=True)
            self._log_path.write_text("".join(line for line in lines if line.partition(" ")[0] not in file_names))

    def _upload_file(self, entry: StoredFile) -> str:
        """Uploads `entry` under a temporary name, renames it, and returns its log line."""

        def put_file(file_system: Any, path: str) -> None:
            parent_path = path.rpartition("/")[0]
            partial_path = f"{parent_path}/.{entry.file}.partial"
            file_system.makedirs(parent_path, exist_ok=True)
            file_system.put_file(str(self._directory / entry.file), partial_path)
            file_system.mv(partial_path, path)

        (self._destination / entry.file).run_request(put_file, "write")
        return self._make_log_line(entry)

    def _make_log_line(self, entry: StoredFile) -> str:
        stat = (self._destination / entry.file).get_stat()
        return f"{entry.file} {entry.sha256} {json.dumps([stat.size, stat.version] if stat else None)}"

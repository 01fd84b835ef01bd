"""Changes to the classes and labels of a model, none of which loses or merges data without saying so."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from auxbench.errors import AuxbenchError, UsageError, format_truncated_list, make_unknown_name_error
from auxbench.model.classifier.records import ImageRecord
from auxbench.runtime.progress import log
from auxbench.sources.class_source import fold_class_name

MAX_LOGGED_IMAGES = 20


@dataclass
class LabelSet:
    """The classes and labelled images of a model while it is being fitted or edited.

    Attributes:
        classes: Class names, in label order. A class may have no image.
        records: The labelled images.
        moved: The `path`, the old class (`from`) and the new class (`to`) of each image that was relabelled.
        conflicts: The `paths` and `classes` of each picture that was left out because it had several labels.
    """

    classes: list[str] = field(default_factory=list)
    records: list[ImageRecord] = field(default_factory=list)
    moved: list[dict[str, str]] = field(default_factory=list)
    conflicts: list[dict[str, Any]] = field(default_factory=list)

    def count_images(self) -> dict[str, int]:
        """Return the image count of each class, in label order."""
        counts = Counter(record.label for record in self.records)
        return {name: counts[name] for name in self.classes}

    def remove_entries(self, names: Sequence[str]) -> None:
        """Remove each of `names`: a class with its images, or else the image that was read from that path.

        Raises:
            UsageError: A name is neither a class nor the path of an image.
        """
        paths = {Path(record.path).absolute() for record in self.records}
        removed_paths = {Path(name).absolute() for name in names if not self._find_class(name)} & paths
        removed_classes = {self._get_class(name) for name in names if Path(name).absolute() not in removed_paths}
        for name, image_count in self.count_images().items():
            if name in removed_classes:
                log.info("Removing the class %s and its %s images", name, f"{image_count:,}")
        kept_records = []
        for record in self.records:
            if Path(record.path).absolute() in removed_paths:
                log.info("Removing the image %s from the class %s", record.path, record.label)
            elif record.label not in removed_classes:
                kept_records.append(record)
        self.classes, self.records = [name for name in self.classes if name not in removed_classes], kept_records

    def rename_classes(self, assignments: Sequence[str], allows_merging: bool) -> None:
        """Apply all `assignments`, each `OLD=NEW`, at once. Classes may get one name only if `allows_merging`.

        Raises:
            UsageError: An assignment is malformed, names an unknown class, or would merge classes.
        """
        new_names: dict[str, str] = {}
        for old_name, new_name in map(self._parse_assignment, assignments):
            if new_names.setdefault(old_name, new_name) != new_name:
                raise UsageError(f"--rename gives the class {old_name} two names. Pass only one of them.")
        names_by_key = {fold_class_name(name): name for name in self.classes if name not in new_names}
        for old_name, new_name in new_names.items():
            if (key := fold_class_name(new_name)) in names_by_key and not allows_merging:
                raise UsageError(
                    f"--rename would merge {old_name} into {names_by_key[key]}, which cannot be undone. Choose "
                    "another name, or pass --overwrite to merge the classes."
                )
            action = "Merging the class %s into %s" if key in names_by_key else "Renaming the class %s to %s"
            new_names[old_name] = names_by_key.setdefault(key, new_name)
            log.info(action, old_name, new_names[old_name])
        self.classes = list(dict.fromkeys(new_names.get(name, name) for name in self.classes))
        self.records = [
            record.relabel(new_names[record.label]) if record.label in new_names else record for record in self.records
        ]

    def add_images(self, classes: Sequence[str], records: Sequence[ImageRecord], is_edit: bool) -> None:
        """Add `classes` and their `records`. `is_edit` is whether they are added to an existing model.

        A picture counts once. One that is here under another label moves to its new class. One with several labels
        among `records` is left out, even if it was here before.

        Raises:
            AuxbenchError: Every image of a class has a second label.
        """
        copies_by_digest: dict[int, list[ImageRecord]] = {}
        for record in records:
            copies_by_digest.setdefault(record.digest, []).append(record)
        old_records = {record.digest: record for record in self.records}
        new_records: dict[int, ImageRecord] = {}
        for digest, copies in copies_by_digest.items():
            if len({record.label for record in copies}) == 1:
                former_labels = old_records.get(digest, copies[0]).relabel(copies[0].label).former_labels
                new_records[digest] = replace(copies[0], is_edited=is_edit, former_labels=former_labels)
            else:
                self.conflicts.append(describe_conflict(copies, is_identical=True))
        self.moved += list_moved_images(self.records, list(new_records.values()))
        self.classes = list(dict.fromkeys([*self.classes, *classes]))
        self.records = [record for record in self.records if record.digest not in copies_by_digest]
        self.records += new_records.values()
        log_conflicts(self.conflicts, "The same picture has several labels, and is left out: %s")
        image_counts = self.count_images()
        if emptied := {name for conflict in self.conflicts for name in conflict["classes"] if not image_counts[name]}:
            raise AuxbenchError(
                f"Every image of {format_truncated_list(sorted(emptied))} is also in another class. Keep each picture "
                "in one class only."
            )

    def _find_class(self, name: str) -> str | None:
        if name in self.classes:
            return name
        return next((known for known in self.classes if fold_class_name(known) == fold_class_name(name)), None)

    def _get_class(self, name: str) -> str:
        if (known_name := self._find_class(name)) is None:
            raise make_unknown_name_error("class", name, self.classes)
        return known_name

    def _parse_assignment(self, text: str) -> tuple[str, str]:
        """Split `text` at the first `=` that follows the name of a class, because a name may contain `=`."""
        parts = [(text[:index], text[index + 1 :].strip()) for index, mark in enumerate(text) if mark == "="]
        old_name, new_name = next(
            (part for part in parts if self._find_class(part[0])), parts[0] if parts else ("", "")
        )
        if not (old_name and new_name):
            raise UsageError(f"--rename must be OLD=NEW, not {text!r}.")
        return self._get_class(old_name), new_name


def list_moved_images(old_records: Sequence[ImageRecord], records: Sequence[ImageRecord]) -> list[dict[str, str]]:
    """Return the `path`, old class and new class of each of `records` that `old_records` label differently."""
    records_by_digest = {record.digest: record for record in records}
    return [
        {"path": record.path, "from": old_record.label, "to": record.label}
        for old_record in old_records
        if (record := records_by_digest.get(old_record.digest)) and record.label != old_record.label
    ]


def describe_conflict(records: Sequence[ImageRecord], is_identical: bool) -> dict[str, Any]:
    """Return the summary's entry for `records`, which show one picture under several labels."""
    return {
        "paths": [record.path for record in records],
        "classes": [record.label for record in records],
        "is_identical": is_identical,
    }


def log_conflicts(conflicts: Sequence[dict[str, Any]], message: str) -> None:
    """Log `message` with the paths and classes of each of the first `conflicts`."""
    for conflict in conflicts[:MAX_LOGGED_IMAGES]:
        images = zip(conflict["paths"], conflict["classes"], strict=True)
        log.warning(message, format_truncated_list(f"{path} ({name})" for path, name in images))
    if len(conflicts) > MAX_LOGGED_IMAGES:
        log.warning("--json lists the other %s under `conflicts`", f"{len(conflicts) - MAX_LOGGED_IMAGES:,}")

"""The checks that replacing a model discards nothing that the new input lacks, and that `--add` undoes no edit."""

from collections import Counter
from collections.abc import Collection, Sequence

from auxbench.errors import AuxbenchError, format_truncated_list
from auxbench.model.classifier.records import UNKNOWN_PATH, ImageRecord
from auxbench.model.classifier.saved_model import ClassifierModel
from auxbench.sources.class_source import fold_class_name


def describe_lost_data(
    model: ClassifierModel,
    classes: Sequence[str],
    records: Sequence[ImageRecord],
    unlabelled_digests: Collection[int],
    pool_classes: Collection[str],
) -> list[str]:
    """Describe each kind of data in `model` that would be lost if another model replaced it.

    Args:
        model: The existing model.
        classes: The classes of the new model.
        records: Its labelled images, with digests of the same kind as those of `model`.
        unlabelled_digests: The digests of its unlabelled images.
        pool_classes: The classes that its pool offers.
    """
    keys, digests = set(map(fold_class_name, classes)), {record.digest for record in records}
    labelled_digests = {(record.digest, fold_class_name(record.label)) for record in records}
    missing_records = [record for record in model.records if record.digest not in digests]
    # A class whose directory was only renamed loses nothing.
    recoverable = {record.label for record in model.records if record.digest in digests and not record.is_edited}
    lost_classes = [name for name in model.classes if fold_class_name(name) not in keys and name not in recoverable]
    lost_class_set = set(lost_classes)
    missing_records = [record for record in missing_records if record.label not in lost_class_set]
    corrected_records = [
        record
        for record in model.records
        if record.is_edited
        and record.digest in digests
        and record.label not in lost_class_set
        and (record.digest, fold_class_name(record.label)) not in labelled_digests
    ]
    losses = []
    if lost_classes:
        losses.append(f"the classes {format_truncated_list(lost_classes)}")
    if missing_records:
        losses.append(f"images that are not in the input ({_format_records(missing_records)})")
    if corrected_records:
        losses.append(f"corrected labels ({_format_records(corrected_records)})")
    stored_digests = model.unlabelled_digests
    known_digests = {*digests, *unlabelled_digests}
    unverified_count = max(0, stored_digests.count(0) - len(unlabelled_digests))  # 0.2.0 stored no digest for these
    if unlabelled_count := unverified_count + len(set(stored_digests) - known_digests - {0}):
        losses.append(f"{unlabelled_count:,} images from --unlabelled")
    if pool_class_count := len(set(model.pool_classes).difference(pool_classes)):
        losses.append(f"{pool_class_count:,} pool classes from --aux")
    return losses


def check_edits_are_kept(model_records: Sequence[ImageRecord], records: Sequence[ImageRecord]) -> None:
    """Raise `AuxbenchError` if one of `records` has a label that an edit replaced in `model_records`."""
    current_labels = {
        (record.digest, fold_class_name(label)): record.label
        for record in model_records
        for label in record.former_labels
        if fold_class_name(label) != fold_class_name(record.label)
    }
    if stale_images := [
        f"{record.path} (now {label})"
        for record in records
        if (label := current_labels.get((record.digest, fold_class_name(record.label))))
    ]:
        raise AuxbenchError(
            f"--add would undo the correction or renaming of {format_truncated_list(stale_images, 3)}. Give these "
            "images their current class in the input, or pass --overwrite with --add to restore their former labels."
        )


def _format_records(records: Sequence[ImageRecord]) -> str:
    counts = Counter(record.label for record in records)
    text = format_truncated_list((f"{count:,} of {name}" for name, count in counts.items()), 4)
    paths = [record.path for record in records if record.path != UNKNOWN_PATH]
    return f"{text}: {format_truncated_list(paths, 3)}" if paths else text

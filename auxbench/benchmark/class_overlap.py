"""Finds classes of a custom benchmark that can contain the same objects: synonyms, and subclasses of another class."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from auxbench.benchmark.target_classes import SPLITS, TargetClass
from auxbench.datasets.tables import read_release_counts
from auxbench.errors import AuxbenchError
from auxbench.runtime.progress import log
from auxbench.taxonomy.names import describe_synset, list_singular_forms, resolve_synsets
from auxbench.taxonomy.wordnet import load_wordnet

MAX_REPORTED_OVERLAPS = 20
MIN_SUBCLASS_COUNT = 3  # a `wnid` that this many classes have is their superclass, as in a fine-grained data set
_PERSON, _ANIMAL = "n00007846", "n00015388"


@dataclass(frozen=True)
class _Senses:
    """The synsets by which a class is compared.

    Attributes:
        possible: The synsets that the class may be equal to. It is empty for a class that WordNet lacks and whose
            `wnid` is a superclass, such as `laysan_albatross` with the wnid of `albatross`.
        primary: The most probable of `possible`.
        depictable: The synsets that the class's images may show. Unlike `possible`, it omits most figurative senses.
        is_assumed: Whether the name is unrelated to the `wnid`, so that the class may be only a subclass of `possible`.
    """

    possible: tuple[str, ...]
    primary: tuple[str, ...]
    depictable: tuple[str, ...]
    is_assumed: bool = False


@dataclass(frozen=True)
class _Overlap:
    """Two class names that share the synset `wnid`, which is empty if WordNet lacks them.

    Unless `is_synonym`, `second` is a subclass of `first`.
    """

    first: str
    second: str
    wnid: str
    is_synonym: bool


def check_class_overlap(classes: Sequence[TargetClass], *, check_subclasses: bool) -> None:
    """Raises `AuxbenchError` if two of `classes` are the same class, or may overlap and are in different splits.

    If `check_subclasses` is false, a class may be a subclass of a class in another split.
    """
    splits = {target.name: target.split for target in classes}
    senses = _get_senses_by_name(classes)
    overlaps = [
        overlap
        for overlap in _find_synonyms(senses)
        if splits[overlap.first] != splits[overlap.second]
        or (senses[overlap.first].primary == senses[overlap.second].primary and not _is_assumed(overlap, senses))
    ]
    if check_subclasses:
        overlaps += [overlap for overlap in _find_subclasses(senses) if splits[overlap.first] != splits[overlap.second]]
    if overlaps:
        raise AuxbenchError(_format_overlaps(overlaps, splits))


def group_overlapping_classes(classes: Sequence[TargetClass]) -> list[TargetClass]:
    """Returns `classes`, with those that may overlap moved to the earliest of their splits in `SPLITS`."""
    splits = {target.name: target.split for target in classes}
    senses = _get_senses_by_name(classes)
    pairs = [(overlap.first, overlap.second) for overlap in (*_find_synonyms(senses), *_find_subclasses(senses))]
    while separated_pairs := [(first, second) for first, second in pairs if splits[first] != splits[second]]:
        for pair in separated_pairs:
            earlier, later = sorted(pair, key=lambda name: SPLITS.index(splits[name]))
            if splits[later] != splits[earlier]:
                log.info("Assigning %s to the %s split, because it may overlap %s", later, splits[earlier], earlier)
                splits[later] = splits[earlier]
    return [replace(target, split=splits[target.name]) for target in classes]


def _is_assumed(overlap: _Overlap, senses: dict[str, _Senses]) -> bool:
    return senses[overlap.first].is_assumed or senses[overlap.second].is_assumed


def _get_senses_by_name(classes: Sequence[TargetClass]) -> dict[str, _Senses]:
    class_counts = Counter(target.wnids for target in classes if target.pinned)
    return {target.name: _get_senses(target, class_counts[target.wnids] >= MIN_SUBCLASS_COUNT) for target in classes}


def _has_superclass_in_name(target: TargetClass) -> bool:
    """Returns whether the name of `target` has a word of its synsets, as `laysan_albatross` does for `albatross`."""
    lemmas = [lemma for wnid in target.wnids for lemma in load_wordnet().list_lemmas(wnid)]
    head_words = {lemma.lower().replace(" ", "_").rpartition("_")[2] for lemma in lemmas}
    return any(head_words.intersection([word, *list_singular_forms(word)]) for word in target.name.split("_"))


def _get_senses(target: TargetClass, has_shared_wnids: bool) -> _Senses:
    name_senses = resolve_synsets(target.name)
    is_known_kind = any(_is_kind_of(sense, wnid) for sense in name_senses for wnid in target.wnids)
    if target.pinned and not (is_known_kind or has_shared_wnids or _has_superclass_in_name(target)):
        return _Senses(target.wnids, target.wnids, target.wnids, is_assumed=True)  # such as a name in another language
    if target.pinned:
        exact_senses = tuple(wnid for wnid in target.wnids if wnid in name_senses)
        return _Senses(exact_senses, exact_senses, target.wnids)
    if not (possible := load_wordnet().filter_physical_senses(name_senses)):
        return _Senses((), (), ())
    # The first sense may not be the one in photographs: a `tiger` is first a person, and a `crane` first a writer.
    imagenet_senses = [w for w in possible if w in read_release_counts("winter21") and not _is_kind_of(w, _PERSON)]
    animal_senses = [wnid for wnid in imagenet_senses if _is_kind_of(wnid, _ANIMAL)]
    depictable = animal_senses + imagenet_senses[:1]
    if not (animal_senses and _is_kind_of(possible[0], _PERSON)):
        depictable.append(possible[0])
    return _Senses(possible, tuple(depictable[:1]), tuple(dict.fromkeys(depictable)))


def _is_kind_of(wnid: str, ancestor: str) -> bool:
    return ancestor in load_wordnet().get_ancestor_distances(wnid)


def _find_synonyms(senses: dict[str, _Senses]) -> Iterator[_Overlap]:
    names_by_wnid: dict[str, list[str]] = defaultdict(list)
    for name, class_senses in senses.items():
        for wnid in class_senses.possible:
            names_by_wnid[wnid].append(name)
    wnid_by_pair: dict[tuple[str, str], str] = {}
    for wnid, names in names_by_wnid.items():
        for pair in combinations(sorted(names), 2):
            if pair not in wnid_by_pair or wnid in senses[pair[0]].primary:
                wnid_by_pair[pair] = wnid
    for name, class_senses in senses.items():  # a plural of a name that WordNet lacks
        for singular in list_singular_forms(name):
            if not class_senses.possible and senses.get(singular) == class_senses:
                wnid_by_pair[singular, name] = next(iter(class_senses.depictable), "")
    return (_Overlap(*pair, wnid, is_synonym=True) for pair, wnid in wnid_by_pair.items())


def _find_subclasses(senses: dict[str, _Senses]) -> Iterator[_Overlap]:
    names_by_wnid: dict[str, list[str]] = defaultdict(list)
    for name, class_senses in senses.items():
        for wnid in set(class_senses.depictable) & set(class_senses.possible):
            names_by_wnid[wnid].append(name)
    for name, class_senses in senses.items():
        wnid_by_superclass = {
            superclass: ancestor
            for wnid in class_senses.depictable
            for ancestor in load_wordnet().get_ancestor_distances(wnid)
            if ancestor not in class_senses.possible
            for superclass in names_by_wnid.get(ancestor, ())
        }
        yield from (_Overlap(other, name, wnid, is_synonym=False) for other, wnid in wnid_by_superclass.items())


def _format_overlaps(overlaps: list[_Overlap], splits: dict[str, str]) -> str:
    lines = ["These classes can contain the same objects:"]
    for overlap in overlaps[:MAX_REPORTED_OVERLAPS]:
        first, second = (f"{name} ({splits[name]})" for name in (overlap.first, overlap.second))
        relation = f"{first} and {second} both name" if overlap.is_synonym else f"{second} is a kind of {first}, as"
        lines.append(f"  {relation} {describe_synset(overlap.wnid) if overlap.wnid else 'one class'}")
    if len(overlaps) > MAX_REPORTED_OVERLAPS:
        lines.append(f"  and {len(overlaps) - MAX_REPORTED_OVERLAPS:,} more pairs")
    lines.append(
        "Merge or remove duplicate classes, and put a class in the same split as its subclasses. If two classes do "
        "differ, pass --classes a table with `name`, `split` and `wnid` columns, and give each the wnid of what its "
        "images show, such as crane.n.05, or several wnids separated by spaces. Name a subclass that WordNet lacks "
        "after its superclass, such as laysan_albatross."
    )
    return "\n".join(lines)

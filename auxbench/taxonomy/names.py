"""Resolves class names to WordNet synsets. A `name` is normalized: lower case, with `_` between words."""

import difflib
import re
from functools import cache

from auxbench.datasets.tables import read_class_rows
from auxbench.taxonomy.wordnet import load_wordnet

# WordNet's rules for regular plurals, as (plural suffix, singular suffix).
_PLURAL_SUFFIXES = (
    ("s", ""),
    ("ses", "s"),
    ("ves", "f"),
    ("xes", "x"),
    ("zes", "z"),
    ("ches", "ch"),
    ("shes", "sh"),
    ("men", "man"),
    ("ies", "y"),
)
_MAX_DISPLAYED_NAME_LENGTH = 80


def resolve_synsets(name: str) -> tuple[str, ...]:
    """Returns the wnids of all noun senses of `name` and then of its singular, most frequent sense first.

    A wnid, or a name such as `crane.n.05`, resolves to that one synset. A name that WordNet lacks may end in a
    superclass: `maple_tree` resolves to the senses of `maple` that are trees. A CIFAR-100 name such as
    `aquarium_fish` otherwise has the synsets of the standard data set. An unknown name resolves to `()`.
    """
    wordnet = load_wordnet()
    if name in wordnet:
        return (name,)
    if match := re.fullmatch(r"(.+)\.n\.0*([1-9]\d{0,2})", name):
        lemma, sense_number = match[1], int(match[2])
        return tuple(wordnet.list_senses(lemma)[sense_number - 1 : sense_number])
    if senses := _list_word_senses(name):
        return senses
    qualified_name, _, superclass = name.rpartition("_")
    superclass_senses = set(_list_word_senses(superclass))
    senses = tuple(
        wnid
        for wnid in _list_word_senses(qualified_name)
        if superclass_senses & (wordnet.get_ancestor_distances(wnid).keys() - {wnid})
    )
    return senses or _read_cifar_synsets().get(name, ())


@cache
def _read_cifar_synsets() -> dict[str, tuple[str, ...]]:
    return {row["name"]: tuple(row["wnids"].split()) for row in read_class_rows("cifar-fs")}


def _list_word_senses(name: str) -> tuple[str, ...]:
    lemmas = (name, *list_singular_forms(name))
    return tuple(dict.fromkeys(wnid for lemma in lemmas for wnid in load_wordnet().list_senses(lemma)))


def list_singular_forms(name: str) -> list[str]:
    """Returns the singular forms that `name` can have if it is a plural. They need not be in WordNet."""
    prefix, separator, last_word = name.rpartition("_")
    irregular_plurals = load_wordnet().irregular_plurals
    if name in irregular_plurals or last_word in irregular_plurals:
        return irregular_plurals.get(name) or [prefix + separator + word for word in irregular_plurals[last_word]]
    if name.endswith("ss") or (len(name) <= 3 and load_wordnet().list_senses(name)):  # `gas` is not the plural of `Ga`
        return []
    return [name.removesuffix(plural) + singular for plural, singular in _PLURAL_SUFFIXES if name.endswith(plural)]


def suggest_lemmas(name: str) -> list[str]:
    """Returns up to two lemmas that are spelled like `name`, then the longest suffix of its words that is in WordNet.

    For example, the suffix of `laysan_albatross` is `albatross`.
    """
    candidates = [
        lemma for lemma in load_wordnet().list_vocabulary() if lemma[0] == name[:1] and abs(len(lemma) - len(name)) <= 2
    ]
    words = name.split("_")
    suffixes = ("_".join(words[start:]) for start in range(1, len(words)))
    known_suffixes = [suffix for suffix in suffixes if resolve_synsets(suffix)]
    return difflib.get_close_matches(name, candidates, n=2, cutoff=0.8) + known_suffixes[:1]


def describe_synset(wnid: str) -> str:
    """Formats `wnid` with its name and first parent, which distinguishes senses: `n02012849 crane (wading bird)`."""
    wordnet = load_wordnet()
    description = f"{wnid} {wordnet.get_name(wnid)}"
    parents = wordnet.list_parents(wnid)
    return f"{description} ({wordnet.get_name(parents[0])})" if parents else description


def format_unknown_names(names: list[str], max_count: int = 20) -> str:
    """Formats the first `max_count` of `names` for an error message, one per line, with suggested lemmas."""
    lines = []
    for name in names[:max_count]:
        truncated_name = name[:_MAX_DISPLAYED_NAME_LENGTH]
        suggestions = [
            f"{lemma} ({load_wordnet().filter_physical_senses(resolve_synsets(lemma))[0]})"
            for lemma in suggest_lemmas(truncated_name)
        ]
        hint = f": did you mean {' or '.join(suggestions)}?" if suggestions else ""
        lines.append(f"  {truncated_name}{hint}")
    if len(names) > max_count:
        lines.append(f"  and {len(names) - max_count:,} more")
    return "\n".join(lines)

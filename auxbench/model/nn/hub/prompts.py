"""Converts class names to the text that a text encoder reads."""

import re
import unicodedata

from auxbench.taxonomy.wordnet import load_wordnet

PROMPT_TEMPLATE = "a photo of a {}."

_WNID_PATTERN = re.compile(r"n\d{8}")
# A wnid, `12.` or a zero-padded index. Any other number may be part of the name, as in `100_dollar_bill`.
_PREFIX_PATTERN = re.compile(r"^(?:n\d{8}[\s._-]|\d+[.)]|0\d+[\s_-])[\s._-]*(?=[^\W\d_])")
_SENSE_SUFFIX_PATTERN = re.compile(r"\.n\.\d+$")
_WORD_BOUNDARY_PATTERN = re.compile(r"[\s_/]+|(?<=[a-z]{2})(?=[A-Z][a-z])")


def format_class_name(name: str) -> str:
    """Return the class or directory `name` as words: `001.Black_footed_Albatross` gives `Black footed Albatross`.

    A wnid gives its first WordNet lemma. Underscores, slashes and camel case separate words.
    """
    name = unicodedata.normalize("NFC", name).strip()
    if _WNID_PATTERN.fullmatch(name) and name in load_wordnet():
        return load_wordnet().get_name(name)
    words = _WORD_BOUNDARY_PATTERN.split(_SENSE_SUFFIX_PATTERN.sub("", _PREFIX_PATTERN.sub("", name)))
    return " ".join(filter(None, words)) or name


def make_prompt(name: str) -> str:
    """Return the sentence that is embedded for the class or directory `name`."""
    return PROMPT_TEMPLATE.format(format_class_name(name))

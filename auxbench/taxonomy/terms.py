"""Converts class names to NumberBatch terms."""

import re
import unicodedata

# An apostrophe or a period is part of a word only between two letters.
_WORD_PATTERN = re.compile(r"[^\W_]+(?:(?<=[^\W\d_])['.](?=[^\W\d_])[^\W_]+)*")
_ARTICLES = {"a", "an", "the"}


def to_numberbatch_term(name: str) -> str:
    """Normalizes `name` as NumberBatch does.

    The term is lower case, has `_` between words, and omits articles and a leading "to". If it has two consecutive
    digits, every digit becomes `#`.
    """
    words = _WORD_PATTERN.findall(unicodedata.normalize("NFC", name).casefold().replace("\u2019", "'"))
    content_words = [word for word in words if word not in _ARTICLES]
    if content_words[:1] == ["to"]:
        del content_words[0]
    term = "_".join(content_words or words)
    return re.sub(r"\d", "#", term) if re.search(r"\d\d", term) else term

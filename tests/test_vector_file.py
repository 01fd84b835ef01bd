"""Tests for parsing `--vectors` files."""

import pytest

from auxbench.errors import AuxbenchError
from auxbench.taxonomy.vectors import VectorFile


@pytest.mark.parametrize(
    "text",
    [
        "\n2 2\ncat 3 4\ndog 0 2\n",
        "2 2\n\n\ncat 3 4\ndog 0 2\n",
        "2 2\r\n\r\ncat 3 4\r\n\r\ndog 0 2\r\n\r\n",
        " \ncat 3 4\n \n\t\ndog 0 2\n\n",
    ],
)
def test_blank_lines_are_ignored(tmp_path, text):
    (path := tmp_path / "vectors.txt").write_bytes(text.encode())
    vectors = VectorFile(path).get_unit_vectors(["cat", "dog"])
    assert {term: vector.tolist() for term, vector in vectors.items()} == {"cat": [0.6, 0.8], "dog": [0, 1]}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("1 2\ncat 3 4\ndog 0 2\n", "has 2 terms, but its header declares 1"), ("\n\n", "first row is not a term")],
)
def test_invalid_file_is_rejected(tmp_path, text, expected_message):
    (path := tmp_path / "vectors.txt").write_text(text)
    with pytest.raises(AuxbenchError, match=expected_message):
        VectorFile(path)

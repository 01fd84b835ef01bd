"""Generates the packaged WordNet 3.0 noun table with nltk.

python scripts/make_wordnet_table.py PATH/TO/wordnet.zip
"""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import click
import nltk
import pyarrow as pa
import pyarrow.parquet as pq

from auxbench.taxonomy.wordnet import GLOSS_TABLE_PATH, IRREGULAR_PLURALS_PATH, NOUN_TABLE_PATH


def open_wordnet(archive: Path, temporary_directory: Path) -> Any:
    """Copies `archive` into `temporary_directory`, checks that it is WordNet 3.0, and returns nltk's reader for it."""
    # nltk reads only from a registered data directory that contains corpora/wordnet.zip.
    (temporary_directory / "corpora").mkdir()
    shutil.copy(archive, temporary_directory / "corpora" / "wordnet.zip")
    nltk.data.path.insert(0, str(temporary_directory))
    wordnet = nltk.corpus.wordnet
    dog = wordnet.synset_from_pos_and_offset("n", 2084071)
    if wordnet.get_version() != "3.0" or dog is None or dog.name() != "dog.n.01":
        raise click.ClickException(f"{archive} is corrupt or is not WordNet 3.0, the version that ImageNet wnids use.")
    return wordnet


def list_sense_numbers(wordnet: Any, synset: Any) -> list[int]:
    """Returns, for each lemma of `synset`, the 1-based index of `synset` among that lemma's senses in `wordnet`."""
    sense_numbers = []
    for lemma_name in synset.lemma_names():
        senses = dict.fromkeys(lemma.synset() for lemma in wordnet.lemmas(lemma_name, "n"))
        sense_numbers.append(list(senses).index(synset) + 1)
    return sense_numbers


def build_noun_table(wordnet: Any) -> pa.Table:
    """Returns a table with one row per noun synset of the nltk reader `wordnet`, sorted by offset."""
    nouns = sorted(wordnet.all_synsets("n"), key=lambda noun: noun.offset())
    parents = [sorted(parent.offset() for parent in noun.hypernyms() + noun.instance_hypernyms()) for noun in nouns]
    return pa.table(
        {
            "offset": pa.array([noun.offset() for noun in nouns], pa.int32()),
            "senses": pa.array([list_sense_numbers(wordnet, noun) for noun in nouns], pa.list_(pa.int8())),
            "lemmas": [" ".join(noun.lemma_names()) for noun in nouns],
            "parents": pa.array(parents, pa.list_(pa.int32())),
        }
    )


def build_gloss_table(wordnet: Any) -> pa.Table:
    """Returns the definition of each noun synset of the nltk reader `wordnet`, sorted by offset."""
    nouns = sorted(wordnet.all_synsets("n"), key=lambda noun: noun.offset())
    return pa.table({"gloss": [noun.definition() for noun in nouns]})


@click.command(help=__doc__)
@click.argument("archive", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(archive: Path) -> None:
    """Writes the nouns, their glosses, the irregular plurals and the license from the WordNet zip file `archive`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        wordnet = open_wordnet(archive, Path(temporary_directory))
        table, glosses = build_noun_table(wordnet), build_gloss_table(wordnet)
    pq.write_table(glosses, GLOSS_TABLE_PATH, compression="zstd", compression_level=19, use_dictionary=False)
    pq.write_table(
        table,
        NOUN_TABLE_PATH,
        compression="zstd",
        compression_level=19,
        use_dictionary=False,
        column_encoding={"offset": "DELTA_BINARY_PACKED"},
    )
    license_path = NOUN_TABLE_PATH.with_name("WORDNET-LICENSE")
    for member, path in (("LICENSE", license_path), ("noun.exc", IRREGULAR_PLURALS_PATH)):
        path.write_bytes(zipfile.Path(archive, f"wordnet/{member}").read_bytes())
    click.echo(f"Wrote {len(table):,} nouns to {NOUN_TABLE_PATH}")


if __name__ == "__main__":
    main()

"""Start-up time, `build-levels` against nltk, and loading NumberBatch against gensim."""

import gzip
import json
import os
import shutil
import sys
from dataclasses import replace

import numpy as np

from benchmarks.harness import (
    AUXBENCH_EXECUTABLE,
    format_row,
    get_legacy_executable,
    measure_cli,
    measure_command,
    measure_fastest,
    measure_function,
    time_call,
)

TERM_COUNT, DIMENSION = 516_782, 300  # of the official English file
REQUESTED_TERMS = [f"term_{index}" for index in range(0, TERM_COUNT, 25)]  # about as many as ImageNet-22k's lemmas
COMPARED_TERMS = REQUESTED_TERMS[:100]
NLTK_SCRIPT = """
import json, sys, nltk
nltk.data.path.insert(0, sys.argv[1])
from nltk.corpus import wordnet
held_out, pool = json.load(open(sys.argv[2]))
pool, allowed_counts = set(pool), []
roots = {wordnet.synset_from_pos_and_offset("n", int(wnid[1:])) for wnid in held_out}
for level in range(4):
    pruned, frontier = set(roots), roots
    while frontier := {child for node in frontier for child in node.hyponyms() + node.instance_hyponyms()} - pruned:
        pruned |= frontier
    allowed_counts.append(len(pool - {f"n{synset.offset():08d}" for synset in pruned}))
    roots = {parent for root in roots for parent in root.hypernyms() + root.instance_hypernyms() or [root]}
print(json.dumps(allowed_counts))
"""
GENSIM_SCRIPT = """
import json, sys, time
from gensim.models import KeyedVectors
start_time = time.perf_counter()
vectors = KeyedVectors.load_word2vec_format(sys.argv[1])
seconds = time.perf_counter() - start_time
print(json.dumps([seconds, [vectors.get_vector(term, norm=True).tolist() for term in sys.argv[2:]]]))
"""


def run_comparisons(workspace, temporary_directory):
    startup = measure_fastest(lambda: measure_command(AUXBENCH_EXECUTABLE, "--help"), 7)
    yield format_row("`--help`", startup, target="0.2 s")
    yield compare_pruning(workspace / "data/wordnet.zip", temporary_directory)
    yield from compare_vector_loading(temporary_directory / "vectors.txt.gz")


def compare_pruning(wordnet_archive, workspace):
    import pandas as pd  # not at module level, where it would add to the peak memory of `time_vector_loading`

    flags = ("--dataset", "tiered", "--keep-ancestors", "--json")  # the paper's rule, as in `NLTK_SCRIPT`
    actual = measure_fastest(lambda: measure_cli(workspace, "build-levels", *flags))
    classes, pool = (pd.read_parquet(workspace / f"manifests/tiered/{name}.parquet") for name in ("classes", "level-0"))
    wnids_path = workspace / "wnids.json"
    wnids_path.write_text(json.dumps([classes.query("split != 'train'").name.tolist(), pool.wnid.tolist()]))
    (workspace / "corpora").mkdir()
    shutil.copy(wordnet_archive, workspace / "corpora")
    reference = measure_fastest(lambda: measure_command(sys.executable, "-c", NLTK_SCRIPT, workspace, wnids_path))
    assert [level["allowed"] for level in json.loads(actual.output)["levels"]] == json.loads(reference.output)
    return format_row("`build-levels`, tiered", actual, "nltk", reference, target=3, check="equal counts")


def write_synthetic_vectors(path):
    """Writes a compressed word2vec text file with the size and value range of NumberBatch."""
    vectors = np.random.default_rng(0).normal(0, 0.058, (5000, DIMENSION))
    lines = [" ".join(f"{value:.4f}" for value in vector) for vector in vectors]
    with gzip.open(path, "wt", compresslevel=1) as stream:
        stream.write(f"{TERM_COUNT} {DIMENSION}\n")
        stream.writelines(f"term_{index} {lines[index % len(lines)]}\n" for index in range(TERM_COUNT))


def compare_vector_loading(path):
    write_synthetic_vectors(path)
    cold = measure_function(time_vector_loading, path)
    reference = measure_command(get_legacy_executable("python"), "-c", GENSIM_SCRIPT, path, *COMPARED_TERMS)
    load_seconds, expected_vectors = json.loads(reference.output)
    assert np.allclose(cold.output, expected_vectors, atol=1e-6)
    reference = replace(reference, seconds=load_seconds)
    yield format_row("NumberBatch, first load", cold, "gensim", reference, target=5, check="equal vectors")
    warm = measure_fastest(lambda: measure_function(time_vector_loading, path))
    yield format_row("NumberBatch, cached", warm, target="1 s")


def time_vector_loading(path):
    """Returns the seconds to load `REQUESTED_TERMS` from `path`, and the vectors of `COMPARED_TERMS`."""
    from auxbench.taxonomy.vectors import VectorFile

    os.environ["AUXBENCH_CACHE"] = str(path.parent)
    seconds, vectors = time_call(lambda: VectorFile(path).get_unit_vectors(REQUESTED_TERMS))
    return seconds, [vectors[term] for term in COMPARED_TERMS]

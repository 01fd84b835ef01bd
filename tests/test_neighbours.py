"""Tests for class similarity, candidate classes and the `neighbours` command."""

import gzip
import json
import runpy
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from auxbench.benchmark.candidates import CandidateFinder
from auxbench.datasets.tables import read_release_counts
from auxbench.taxonomy.concepts import Concept
from auxbench.taxonomy.similarity.numberbatch import NumberBatch
from auxbench.taxonomy.similarity.wordnet import WuPalmer
from auxbench.taxonomy.terms import to_numberbatch_term
from auxbench.taxonomy.wordnet import load_wordnet
from tests.helpers import BASSET, BEAGLE, CHECKOUT, CHEETAH, DALMATIAN, DOG, SHARED, SPLITS, WorkspaceCli, needs_shared

VECTORS = "5 2\nbasset 3 4\nbeagle 0 2\ndog 1 0\nentity -1 -1\nhound -1 0\n"


def find_ranks_by_brute_force(excluded_mask, ranking, ways, neighbour_count):
    """Enumerates all episodes, and returns the positions in `ranking` that at least one uses."""
    ranks = set()
    for other_class_count in range(ways):
        for other_classes in combinations(range(len(excluded_mask)), other_class_count):
            episode_mask = excluded_mask[list(other_classes)].any(axis=0)
            ranks.update(np.flatnonzero(~episode_mask[ranking])[:neighbour_count].tolist())
    return ranks


@given(
    excluded_mask=arrays(bool, (6, 24), fill=st.nothing()), ways=st.integers(2, 5), neighbour_count=st.integers(1, 4)
)
def test_candidates_include_every_class_that_an_episode_uses(excluded_mask, ways, neighbour_count):
    ranking = np.flatnonzero(~excluded_mask[0])
    ranks = CandidateFinder(excluded_mask, ways, neighbour_count).find_candidate_ranks(ranking)
    assert set(ranks) >= find_ranks_by_brute_force(excluded_mask, ranking, ways, neighbour_count)


@given(
    subtrees=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 15)), min_size=2, max_size=7),
    order=st.permutations(range(32)),
    ways=st.integers(2, 5),
)
def test_candidates_are_exact_on_a_tree(subtrees, order, ways):
    excluded_mask = np.array([np.arange(32) >> height == node % (32 >> height) for height, node in subtrees])
    ranking = np.array([leaf for leaf in order if not excluded_mask[0, leaf]])
    ranks = CandidateFinder(excluded_mask, ways, 3).find_candidate_ranks(ranking)
    assert set(ranks) == find_ranks_by_brute_force(excluded_mask, ranking, ways, 3)


@pytest.fixture(scope="module")
def ranked_fc100(tmp_path_factory):
    cli = WorkspaceCli(tmp_path_factory.mktemp("fc100"))
    cli("build-levels", "--dataset", "fc100")
    cli("neighbours", "--similarity", "wordnet", "--ways", 3)
    return cli


@pytest.mark.parametrize("level", range(4))
@pytest.mark.slow
def test_neighbours_contain_the_nearest_eight_classes_of_every_episode(ranked_fc100, level):
    pool = ranked_fc100.read_table(f"level-{level}", "fc100")
    classes = ranked_fc100.read_table("classes", "fc100").set_index("name")
    neighbours = ranked_fc100.read_table("neighbours", "fc100").query("level == @level")
    pruned_masks = {
        name: np.array([name in pruning_classes for pruning_classes in pool.pruned_by])
        for name in classes.query("split != 'train'").index
    }
    test_mask = np.any([pruned_masks[name] for name in classes.query("split == 'test'").index], axis=0)
    similarity = WuPalmer(pool.wnid.tolist(), None)
    for split, split_mask in (("test", False), ("val", test_mask)):
        names = classes[classes.split == split].index
        excluded_mask = np.array([pruned_masks[name] for name in names])
        for name in names[::4]:
            scores = similarity.score_pool([Concept(name, tuple(classes.wnids[name]), False)])[0]
            order = np.argsort(-scores, kind="stable")
            ranking = order[~(pruned_masks[name] | split_mask)[order]]
            rows = neighbours.query("name == @name")
            assert set(rows["rank"] - 1) >= find_ranks_by_brute_force(excluded_mask, ranking, 3, 8)
            assert rows.wnid.tolist() == pool.wnid[ranking[rows["rank"] - 1]].tolist()


def test_helper_classes_are_disjoint_from_training_classes_and_their_neighbours(sharded_once):
    allowed = set(sharded_once.read_table("level-0").query("allowed").wnid)
    train_neighbours = sharded_once.read_table("neighbours").query(f"level == 0 and name in {SPLITS['train']}")
    helpers = sharded_once.read_table("helpers").query("level == 0")
    assert helpers.name.nunique() == min(6, len(allowed) // 10) > 0
    assert CHEETAH in allowed
    assert {*train_neighbours.wnid, *helpers.wnid, *helpers.name} <= allowed - {CHEETAH}
    assert not set(helpers.name) & {*train_neighbours.wnid, *helpers.wnid}


def test_show_lists_each_level(sharded_once):
    rows = sharded_once.run_json("neighbours", "--show", "Beagle")
    assert next(row["wnid"] for row in rows if row["level"] == 0) not in (BEAGLE, CHEETAH)
    assert BASSET in {row["wnid"] for row in rows if row["level"] == 0}
    assert BASSET not in {row["wnid"] for row in rows if row["level"] == 1}
    assert "basset" in sharded_once("neighbours", "--show", "beagle").stdout
    assert "Did you mean 'beagle'" in sharded_once.run_failing("neighbours", "--show", "beegle", status=2)


def test_wu_palmer_matches_a_manual_calculation():
    # Both classes are children of `hound`, which has depth 16 on its longest path from `entity`.
    assert WuPalmer([BASSET], None).score_pool([Concept.from_synset(BEAGLE)])[0, 0] == pytest.approx(2 * 16 / (17 + 17))


@needs_shared
@pytest.mark.slow
def test_table_and_wu_palmer_agree_with_nltk_where_wordnet_is_a_tree(tmp_path):
    script = runpy.run_path(CHECKOUT / "scripts" / "make_wordnet_table.py")
    nltk_wordnet = script["open_wordnet"](SHARED / "facts" / "wordnet" / "wordnet.zip", tmp_path)
    sampled_wnids = ["n09450163", *list(read_release_counts("fall11"))[::50]]
    pool = [
        wnid
        for wnid in sampled_wnids
        if all(
            len(load_wordnet().list_parents(ancestor)) < 2 for ancestor in load_wordnet().get_ancestor_distances(wnid)
        )
    ]
    synsets = [nltk_wordnet.synset_from_pos_and_offset("n", int(wnid[1:])) for wnid in pool]
    assert [load_wordnet().list_lemmas(wnid) for wnid in pool] == [synset.lemma_names() for synset in synsets]
    assert (
        load_wordnet().list_senses("bass")
        == [f"n{synset.offset():08d}" for synset in nltk_wordnet.synsets("bass", "n")][:8]
    )
    actual = WuPalmer(pool, None).score_pool([Concept.from_synset(wnid) for wnid in pool[::12]])
    expected = [[synset.wup_similarity(other) for other in synsets] for synset in synsets[::12]]
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("name", "expected_term"),
    [
        ("Three-toed sloth", "three_toed_sloth"),
        ("St. Bernard", "st_bernard"),
        ("jack-o'-lantern", "jack_o_lantern"),
        ("carpenter's kit", "carpenter's_kit"),
        ("U.S. flag", "u.s_flag"),
        ("hen-of-the-woods", "hen_of_woods"),
        ("vitamin A", "vitamin"),
        ("the", "the"),
        ("B-52", "b_##"),
        ("4x4", "4x4"),
    ],
)
def test_names_are_normalized_to_numberbatch_terms(name, expected_term):
    assert to_numberbatch_term(name) == expected_term


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("plain.txt", VECTORS.encode()),
        ("compressed.txt.gz", gzip.compress(VECTORS.encode())),
        ("windows.txt", b"\xef\xbb\xbf" + VECTORS.replace("\n", " \r\n").encode()),
        ("no_header.txt", VECTORS.partition("\n")[2].encode()),
        ("multilingual.txt", ("6 2\n/c/de/dog 0 1" + VECTORS[3:-1].replace("\n", "\n/c/en/")).encode()),
    ],
)
def test_numberbatch_matches_a_manual_calculation(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    afghan_hound = "n02088094"
    similarity = NumberBatch([BASSET, afghan_hound, DALMATIAN], tmp_path / file_name)
    concepts = [
        Concept("beagle", (BEAGLE,), False),
        Concept("dog_beagle", (DOG,), False),
        Concept("rex", (DOG,), False),
    ]
    sqrt_half = 0.5**0.5
    np.testing.assert_allclose(
        similarity.score_pool(concepts), [[0.8, 0, 0], [1.4 * sqrt_half, -sqrt_half, sqrt_half], [0.6, -1, 1]]
    )
    assert similarity.fallbacks == {afghan_hound: "words", DALMATIAN: "words", "dog_beagle": "words", "rex": "senses"}


def test_vector_file_is_saved_with_its_fallbacks_and_reranked_on_change(cli, sources, tmp_path):
    (vectors_path := tmp_path / "vectors.txt").write_text(VECTORS)
    cli.build_levels(sources)
    cli("neighbours", "--vectors", vectors_path)
    assert cli.read_table("neighbours").query("name == 'beagle'").wnid.iloc[0] == BASSET
    assert json.loads((cli.manifests / "neighbours.json").read_text())["fallbacks"][CHEETAH] == "parents"
    assert cli.run_json("audit")["vector_fallbacks"]["violin"] == "senses"
    assert "Ranking" not in cli("neighbours").stderr
    vectors_path.write_text(VECTORS.replace("basset 3 4", "basset 3 -40"))
    cli("neighbours")
    assert cli.read_table("neighbours").query("name == 'beagle'").wnid.iloc[0] != BASSET


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "the first row is not a term"),
        (VECTORS.replace("dog 1 0", "dog 1").encode(), "Expected 3 columns"),
        (VECTORS.replace("dog 1 0", "dog 1 x").encode(), "'x'"),
        (VECTORS.replace("dog 1 0\n", "").encode(), "header declares 5"),
        (b"1 2\nzzz 1 0\n", "has no vector for"),
        (bytes(range(256)), "Cannot read"),
    ],
)
def test_invalid_vector_file_is_rejected(cli, sources, tmp_path, content, expected_message):
    (tmp_path / "vectors.txt").write_bytes(content)
    cli.build_levels(sources)
    assert expected_message in cli.run_failing("neighbours", "--vectors", tmp_path / "vectors.txt")
    assert not (cli.manifests / "neighbours.parquet").exists()

"""Features, modules and predictions from elsewhere, scored on the benchmark's episodes."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from auxbench import api
from tests.helpers import IMAGES_PER_CLASS, SMOKE_EVAL_ARGS, SPLITS

EVAL = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
OPTIONS = {"episodes": 20, "queries": 4, "shots": 1, "device": "cpu"}


def export_episodes(cli):
    return pd.read_parquet(api.episodes(cli.workspace, episodes=20, queries=4))


def make_predictions(cli):
    """Returns a row for each query. Those of way 0 are wrong in even episodes, so the accuracy is 90%."""
    rows = [
        (episode.episode, query, episode.classes[way or 1 - episode.episode % 2])
        for episode in export_episodes(cli).itertuples()
        for way, queries in enumerate(episode.queries)
        for query in queries
    ]
    return pd.DataFrame(rows, columns=["episode", "query", "prediction"])


def make_features(cli):
    return np.random.default_rng(0).normal(size=(len(cli.read_table("index")), 6))


def test_features_score_as_a_cosine_classifier_on_the_exported_episodes(sharded, tmp_path):
    np.save(path := tmp_path / "mine.npy", features := make_features(sharded))
    [record] = sharded.run_json(*EVAL, "--features", path, "--training-seed", 3)
    index = sharded.read_table("index").query("split == 'test'")
    vectors = dict(zip(index.source, features[index.index], strict=True))
    expected = []
    for episode in export_episodes(sharded).itertuples():
        centroids = np.array([vectors[name] / np.linalg.norm(vectors[name]) for [name] in episode.support])
        expected += [
            (centroids @ vectors[name]).argmax() == way for way, names in enumerate(episode.queries) for name in names
        ]
    assert record["accuracy"] == pytest.approx(100 * np.mean(expected), abs=0.01)
    assert (record["outside_knowledge"], record["pretrained"]) == (["unknown"], True)
    assert (record["training"]["backbone"], record["training"]["seed"]) == ("mine", 3)
    assert not sharded.runs.exists()

    np.savez(path := tmp_path / "subset.npz", features=features[index.index[::-1]], indices=index.index[::-1])
    [subset] = sharded.run_json(*EVAL, "--features", path, "--label", "Ours")
    assert sharded.run_json("compare", record["file"], subset["file"])["difference"] == 0
    assert "Ours" in sharded("report", "--format", "csv").stdout
    message = sharded.run_failing(*EVAL, "--features", path, "--method", "simpleshot")
    assert "has no features for" in message
    assert "class airliner" in message


@pytest.mark.parametrize(
    ("make_arrays", "expected"),
    [
        (lambda features: {"features": features[1:]}, "rows, but index.parquet of toy has"),
        (lambda features: {"features": features[:, :, None]}, "Average the tokens"),
        (lambda features: {"features": features * np.nan}, "magnitude nan for index"),
        (lambda features: {"features": features * 1e300}, "must be finite and at most 1e+12"),
        (lambda features: {"features": features * 0}, "is zero"),
        (lambda features: {"features": features * 1j}, "must be real numbers, not complex128"),
        (lambda features: {"features": features.astype(object)}, "Object arrays cannot be loaded"),
        (lambda features: {"arr_0": features}, "no array `features`, only arr_0"),
        (lambda features: {"features": features[:2], "indices": [4, 4]}, "repeats 4"),
        (lambda features: {"features": features[:2], "indices": [0, -1]}, "has -1, but the rows"),
        (lambda features: {"features": features[:2], "indices": [0.0, 1.0]}, "must be 2 integers"),
    ],
)
def test_invalid_features_are_refused(sharded_once, tmp_path, make_arrays, expected):
    np.savez(path := tmp_path / "features.npz", **make_arrays(make_features(sharded_once)))
    assert expected in sharded_once.run_failing(*EVAL, "--features", path)
    assert not (sharded_once.workspace / "results").exists()


@pytest.mark.slow
def test_module_scores_like_its_features_and_is_unchanged(sharded, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout())
    [record] = api.evaluate_model(sharded.workspace, module, label="Conv", **OPTIONS)
    assert module.training
    assert module[1].num_batches_tracked == 0
    loader = DataLoader(api.image_dataset(sharded.workspace, split="all"), batch_size=512)
    with torch.no_grad():
        np.save(tmp_path / "maps.npy", torch.cat([module.eval()(images) for images, _ in loader]))
    [expected] = api.evaluate(sharded.workspace, features=tmp_path / "maps.npy", **OPTIONS)
    assert record["accuracy"] == expected["accuracy"]
    assert (record["external"]["kind"], record["training"]["backbone"]) == ("model", "Conv")
    with pytest.raises(api.AuxbenchError, match="must be one tensor of shape"):
        api.evaluate_model(sharded.workspace, nn.Flatten(0), **OPTIONS)
    with pytest.raises(api.UsageError, match="masking needs weights"):
        api.evaluate_model(sharded.workspace, module, method="masking", **OPTIONS)


def test_image_dataset_has_only_training_classes_by_default(sharded_once):
    dataset, pixels = api.image_dataset(sharded_once.workspace), sharded_once.read_pixels()
    assert (dataset.classes, len(dataset)) == (SPLITS["train"], 6 * IMAGES_PER_CLASS)
    image, label = dataset[IMAGES_PER_CLASS + 2]
    assert label == 1
    assert np.array_equal((image * 255).round().permute(1, 2, 0), pixels["train", "banjo"][2])
    assert torch.equal(dataset.with_transform(torch.neg)[0][0], -dataset[0][0])
    pool = api.image_dataset(sharded_once.workspace, split="pool", level=1, pseudo_classes="all")
    assert set(pool.classes) <= set(sharded_once.read_table("level-1").query("allowed").wnid)
    assert list(sharded_once.read_table("index").name[pool.indices]) == [pool.classes[label] for label in pool.labels]


@pytest.mark.slow
def test_predictions_score_the_same_in_every_form(sharded, tmp_path):
    table, episodes = make_predictions(sharded), export_episodes(sharded)
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "shuffled.parquet")
    spreadsheet = table.assign(query="C:\\data\\" + table["query"].str.replace("/", "\\")).rename(columns=str.title)
    text = spreadsheet.assign(Prediction=table.prediction.str.upper()).to_csv(sep=";", lineterminator="\r\n")
    (tmp_path / "spreadsheet.csv").write_bytes(f"\ufeffMy run\r\n\r\n{text};;;\r\n".encode())
    ways = [[[way or 1 - number % 2] * 4 for way in range(5)] for number in range(20)]
    episodes.assign(predictions=ways).to_json(tmp_path / "episodes.jsonl", orient="records", lines=True)
    rows = [
        {"episode": number, "image_index": index, "prediction": way or 1 - number % 2}
        for number, episode in enumerate(api.episode_dataset(sharded.workspace, episodes=20, queries=4))
        for index, way in zip(episode["query_indices"].tolist(), episode["labels"].tolist(), strict=True)
    ]
    (tmp_path / "indices.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("shuffled.parquet", "spreadsheet.csv", "episodes.jsonl", "indices.jsonl"):
        arguments = ("eval",) if name == "episodes.jsonl" else EVAL
        [record] = sharded.run_json(*arguments, "--predictions", tmp_path / name, "--label", "Ours")
        # 10 episodes at 80% and 10 at 100%: 1.96 * 10 * sqrt(20 / 19) / sqrt(20) is about 4.5.
        assert (record["accuracy"], record["gain"], record["ci95"]) == (90, 70, pytest.approx(4.5, abs=0.35))
        assert (record["method"], record["baseline"], record["outside_knowledge"]) == ("Ours", "chance", ["unknown"])
    np.save(tmp_path / "features.npy", make_features(sharded))
    [baseline] = sharded.run_json(*EVAL, "--features", tmp_path / "features.npy")
    [record] = sharded.run_json(*EVAL, "--features", tmp_path / "features.npy", "--predictions", tmp_path / name)
    assert record["gain"] == pytest.approx(90 - baseline["accuracy"])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda table: table[1:], "1 queries have no row"),
        (lambda table: pd.concat([table, table[:1]]), "episode 0 has more than one row"),
        (lambda table: table.assign(episode=table.episode + 1), "numbered from 0"),
        (lambda table: table.assign(episode=19 - table.episode), "rows are not queries"),
        (lambda table: table.assign(prediction="banjo"), "'banjo' in episode 0 is not one of its classes"),
        (lambda table: table.assign(prediction=5), "counted from 0"),
        (lambda table: table.assign(prediction=None), "'' in episode 0 is not one of its classes"),
        (lambda table: table.drop(columns="prediction"), "no column `prediction`"),
        (lambda table: table[:0], "no rows"),
    ],
)
def test_invalid_predictions_are_refused(sharded, tmp_path, change, expected):
    change(make_predictions(sharded)).to_csv(path := tmp_path / "predictions.csv", index=False)
    assert expected in sharded.run_failing(*EVAL, "--predictions", path)


def test_predictions_need_one_shot_count(sharded, tmp_path):
    make_predictions(sharded).to_csv(path := tmp_path / "predictions.csv")
    assert "pass --shots exactly once" in sharded.run_failing("eval", "--queries", 4, "--predictions", path, status=2)


@pytest.mark.parametrize(
    ("suffix", "flags"),
    [
        ("csv", "--queries 4 --seed 3 --split val --ways 3"),
        ("parquet", "--queries 2 --setting transductive --imbalance 2"),
        ("jsonl", "--sampling meta-dataset"),
    ],
)
def test_saved_predictions_read_back_with_the_same_scores(trained, tmp_path, suffix, flags):
    path, methods = tmp_path / f"saved.{suffix}", ("--method", "basic", "--method", "support-only")
    saved = trained.run_json("eval", "--episodes", 8, *flags.split(), *methods, "--save-predictions", path)
    actual = trained.run_json("eval", "--predictions", path)

    def summarize(record):
        return record["shots"], record["accuracy"], record["ci95"], record["fingerprints"]["episodes"]

    assert sorted((record["method"], summarize(record)) for record in actual) == sorted(
        (f"saved ({record['method']})", summarize(record)) for record in saved
    )
    if suffix == "csv":
        table = pd.read_csv(path).query("method == 'basic' and shots == 1")
        assert set(table.prediction) <= set(SPLITS["val"])
        assert (table["query"].str.partition("/")[0] == table.label).all()
        assert 100 * (table.prediction == table.label).mean() == pytest.approx(saved[0]["accuracy"], abs=1e-3)

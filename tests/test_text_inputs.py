"""The `class-names` and `text` inputs, `zero-shot`, `--shots 0` and `--patch-tokens`, through the command line."""

import json
import re
import shutil
import textwrap

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from auxbench import api
from tests.helpers import CHECKOUT, SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS
from tests.text_models import MAX_TOKENS, save_tiny_sentence_model, save_tiny_siglip

EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS)
TRAIN_ARGS = ("train", *SMOKE_TRAIN_ARGS)
METHOD_HEADER = """
import json
import torch
from auxbench.model.methods import Method, cosines, pool_and_normalize
from auxbench.model.methods.meta_inc import MetaInc

def record(**values):
    with open(__file__ + ".jsonl", "a") as stream:
        print(json.dumps(values, default=torch.Tensor.tolist), file=stream)
"""
TRAINED_HEAD = """
    class Head(Method):
        inputs = ("class-names", "text")
        needs_training = supports_zero_shots = True

        def __init__(self, channels):
            super().__init__(channels)
            self.projection = torch.nn.Linear(16, channels)

        def forward(self, batch):
            record(names=batch.class_names, text=batch.text, is_shared=batch.text_shares_image_space)
            centroids = pool_and_normalize(batch.support).sum(dim=2) + self.projection(batch.text)
            return 10 * cosines(pool_and_normalize(batch.queries), centroids)
"""


@pytest.fixture(scope="module")
def siglip_directory(tmp_path_factory):
    return save_tiny_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="module")
def sentence_directory(tmp_path_factory):
    return save_tiny_sentence_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def with_siglip(sharded, siglip_directory):
    sharded(*TRAIN_ARGS, "--method", "zero-shot", "--backbone", siglip_directory)
    return sharded


def write_method(directory, source):
    (path := directory / "head.py").write_text(f"{METHOD_HEADER}{textwrap.dedent(source)}\nMETHOD = Head\n")
    return path


def read_recorded_batches(method_path):
    return [json.loads(line) for line in method_path.with_suffix(".py.jsonl").read_text().splitlines()]


def compute_reference_embeddings(directory, names):
    """Returns the embedding of each of `names`, computed with transformers alone."""
    model = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)
    tokenizer, embeddings = transformers.PreTrainedTokenizerFast.from_pretrained(directory), {}
    for name in names:
        tokens = tokenizer(f"a photo of a {name}.", return_tensors="pt").input_ids
        if model.config.model_type == "siglip":
            padded_tokens = torch.nn.functional.pad(tokens, (0, MAX_TOKENS - tokens.shape[1]))
            vector = model.get_text_features(padded_tokens).pooler_output[0]
        else:
            vector = model(tokens).last_hidden_state[0].mean(dim=0)
        embeddings[name] = (vector / vector.norm()).numpy()
    return embeddings


def assert_text_matches_names(directory, names, text):
    expected = compute_reference_embeddings(directory, set(names))
    np.testing.assert_allclose(text, [expected[name] for name in names], atol=1e-5)


def assert_batches_match_model(directory, batches):
    names = [name for batch in batches for episode in batch["names"] for name in episode]
    text = [vector for batch in batches for episode in batch["text"] for vector in episode]
    assert_text_matches_names(directory, names, text)
    return set(names)


def test_zero_shot_accuracy_is_that_of_transformers_at_every_shot_count(with_siglip, siglip_directory):
    # With 12 queries, an episode has every image of the five test classes.
    [record] = with_siglip.run_json(*EVAL_ARGS, "--method", "zero-shot", "--shots", 0, "--queries", 12)
    model, pixels = transformers.AutoModel.from_pretrained(siglip_directory), with_siglip.read_pixels()
    text = torch.from_numpy(np.stack(list(compute_reference_embeddings(siglip_directory, SPLITS["test"]).values())))
    images = torch.from_numpy(np.concatenate([pixels["test", name] for name in SPLITS["test"]]))
    features = model.get_image_features(images.permute(0, 3, 1, 2) / 127.5 - 1).pooler_output
    is_correct = (features @ text.T).argmax(dim=1) == torch.arange(5).repeat_interleave(12)
    assert len(set((features @ text.T).argmax(dim=1).tolist())) > 1  # a constant prediction would prove nothing
    assert record["accuracy"] == pytest.approx(100 * is_correct.double().mean().item(), abs=2)  # bfloat16 features
    assert set(record["outside_knowledge"]) == {"text-model", "pretrained-image-model"}
    assert record["text_model"]["name"] == str(siglip_directory)

    without_support, with_support = with_siglip.run_json(
        *EVAL_ARGS, "--method", "zero-shot", "--shots", 0, "--shots", 5
    )
    assert (without_support["shots"], with_support["shots"]) == (0, 5)
    assert (without_support["accuracy"], without_support["ci95"]) == (with_support["accuracy"], with_support["ci95"])


def test_documented_text_method_runs_and_satisfies_the_contract(with_siglip, tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (CHECKOUT / "docs/own-method.md").read_text())
    (path := tmp_path / "text_blend.py").write_text(next(block for block in blocks if "class TextBlend" in block))
    assert "zero-shots" in api.check_method(path)
    records = with_siglip.run_json(*EVAL_ARGS, "--method", path, "--method", "zero-shot", "--shots", 0)
    assert records[0]["accuracy"] == records[1]["accuracy"]


def test_zero_shots_selects_zero_shot_and_refuses_other_methods(with_siglip):
    assert [record["method"] for record in with_siglip.run_json(*EVAL_ARGS, "--shots", 0)] == ["zero-shot"]
    assert "--shots 0" in with_siglip.run_failing(*EVAL_ARGS, "--method", "protonet", "--shots", 0, status=2)


def test_episodes_without_support_can_be_replayed(with_siglip, tmp_path):
    with_siglip("episodes", "--shots", 0, "--episodes", 20, "--queries", 4, "--out", tmp_path / "episodes.parquet")
    [replayed] = with_siglip.run_json("eval", "--replay", tmp_path / "episodes.parquet", "--device", "cpu")
    [sampled] = with_siglip.run_json(*EVAL_ARGS, "--shots", 0)
    assert (replayed["shots"], replayed["accuracy"], replayed["ci95"]) == (0, sampled["accuracy"], sampled["ci95"])


def test_zero_shot_needs_the_text_tower_of_its_backbone(trained, siglip_directory, sentence_directory):
    zero_shot = ("--method", "zero-shot")
    assert "has no text tower" in trained.run_failing(*TRAIN_ARGS, *zero_shot, status=2)
    assert "has no text tower" in trained.run_failing(*EVAL_ARGS, *zero_shot, status=2)
    trained(*TRAIN_ARGS, *zero_shot, "--backbone", siglip_directory)
    message = trained.run_failing(*EVAL_ARGS, *zero_shot, "--text-model", sentence_directory, status=2)
    assert "Remove --text-model" in message
    trained(*TRAIN_ARGS, "--method", "support-only", "--backbone", siglip_directory, "--patch-tokens")
    assert "Remove --patch-tokens" in trained.run_failing(*EVAL_ARGS, *zero_shot, status=2)


def test_class_names_belong_to_the_ways_and_need_no_text_model(trained, tmp_path):
    path = write_method(
        tmp_path,
        """
        class Head(Method):
            inputs = ("class-names",)

            def forward(self, batch):
                logits = cosines(batch.queries, batch.support.sum(dim=2))
                record(names=batch.class_names, vectors=pool_and_normalize(batch.support).mean(dim=2))
                return logits
        """,
    )
    [record] = trained.run_json(*EVAL_ARGS, "--method", path, "--shots", 8)
    assert "text-model" not in record["outside_knowledge"]
    batch = read_recorded_batches(path)[0]
    names, vectors = np.array(batch["names"]), torch.tensor(batch["vectors"])
    assert sorted(names[0]) == SPLITS["test"]
    assert (names[0][torch.cdist(vectors[1:], vectors[:1]).argmin(dim=-1)] == names[1:]).all()


@pytest.mark.parametrize("shots", [0, 1])
def test_trained_head_gets_the_text_tower(sharded, siglip_directory, tmp_path, shots):
    path = write_method(tmp_path, TRAINED_HEAD)
    sharded(*TRAIN_ARGS, "--method", path, "--backbone", siglip_directory, "--shots", shots)
    [record] = sharded.run_json(*EVAL_ARGS, "--method", path, "--shots", shots)
    batches = read_recorded_batches(path)
    assert all(batch["is_shared"] for batch in batches)
    names = assert_batches_match_model(siglip_directory, batches)
    assert all(names & set(split_names) for split_names in SPLITS.values())
    assert record["text_model"]["shares_image_space"]


@pytest.mark.slow
def test_trained_head_keeps_its_sentence_model(trained, sentence_directory, tmp_path):
    path, other_directory = write_method(tmp_path, TRAINED_HEAD), save_tiny_sentence_model(tmp_path / "other", seed=1)
    train_args, eval_args = (*TRAIN_ARGS, "--method", path), (*EVAL_ARGS, "--method", path, "--shots", 1)
    checkpoints = trained.run_json(*train_args, "--text-model", sentence_directory)
    [record] = trained.run_json(*eval_args)
    batches = read_recorded_batches(path)
    assert not any(batch["is_shared"] for batch in batches)
    assert_batches_match_model(sentence_directory, batches)
    assert "text-model" in record["outside_knowledge"]

    copied_directory = shutil.copytree(sentence_directory, tmp_path / "copy")
    assert trained.run_json(*eval_args, "--text-model", copied_directory)[0]["fingerprints"] == record["fingerprints"]
    message = trained.run_failing(*eval_args, "--text-model", other_directory, status=2)
    assert "was trained with the text model" in message
    assert trained.run_json(*train_args, "--text-model", other_directory)[1] != checkpoints[1]
    assert trained.run_json(*eval_args)[0]["fingerprints"]["text"] != record["fingerprints"]["text"]


@pytest.mark.slow
def test_end_to_end_training_gets_the_sentence_model(sharded, sentence_directory, tmp_path):
    path = write_method(tmp_path, f'{TRAINED_HEAD}\n        method_stages = ("end-to-end",)\n')
    sharded(*TRAIN_ARGS, "--method", path, "--text-model", sentence_directory)
    [record] = sharded.run_json(*EVAL_ARGS, "--method", path, "--shots", 1)
    assert record["text_model"]["name"] == str(sentence_directory)
    assert assert_batches_match_model(sentence_directory, read_recorded_batches(path)) & set(SPLITS["train"])


def test_unusable_text_model_is_refused_before_training(sharded, hub_model_directory, tmp_path):
    path = write_method(tmp_path, TRAINED_HEAD)
    for text_model in (tmp_path, tmp_path / "missing", hub_model_directory):
        assert "Cannot load the text model" in sharded.run_failing(
            *TRAIN_ARGS, "--method", path, "--text-model", text_model
        )
    assert not list(sharded.runs.glob("*.safetensors"))


@pytest.mark.slow
def test_incremental_method_gets_the_text_of_ways_and_base_classes(sharded, sentence_directory, tmp_path):
    path = write_method(
        tmp_path,
        """
        class Head(MetaInc):
            inputs = ("class-names", "text")

            def __init__(self, channels, base_class_count=0):
                super().__init__(channels, base_class_count)
                self.bias = torch.nn.Parameter(torch.zeros(16))

            def forward(self, batch):
                record(names=batch.class_names, text=batch.text, **batch.extra_inputs)
                base_text = batch.extra_inputs["base_text"].expand(len(batch.text), -1, -1)
                return super().forward(batch) + (torch.cat([batch.text, base_text], dim=1) @ self.bias)[:, None]
        """,
    )
    _, checkpoint = sharded.run_json(*TRAIN_ARGS, "--method", path, "--text-model", sentence_directory)
    assert safetensors.torch.load_file(checkpoint)["bias"].any()
    [record] = sharded.run_json(*EVAL_ARGS, "--method", path, "--setting", "incremental", "--queries", 1, "--shots", 1)
    assert record["text_model"]["name"] == str(sentence_directory)
    batches = read_recorded_batches(path)
    assert assert_batches_match_model(sentence_directory, batches) >= set(SPLITS["test"])
    assert all(batch["base_class_names"] == SPLITS["train"] for batch in batches)
    assert_text_matches_names(sentence_directory, SPLITS["train"], batches[-1]["base_text"])


def test_patch_tokens_are_a_separate_backbone_with_spatial_maps(sharded, hub_model_directory, tmp_path):
    path = write_method(
        tmp_path,
        """
        class Head(Method):
            def forward(self, batch):
                record(shape=batch.queries.shape[2:])
                return cosines(batch.queries, batch.support.sum(dim=2))
        """,
    )
    records = []
    for flags, expected_shape in [((), [32, 1, 1]), (("--patch-tokens",), [32, 6, 6])]:
        sharded(*TRAIN_ARGS, "--method", path, "--backbone", hub_model_directory, *flags)
        records += sharded.run_json(*EVAL_ARGS, "--method", path, "--shots", 1)
        assert read_recorded_batches(path)[-1]["shape"] == expected_shape
    assert records[0]["embedding"] != records[1]["embedding"]
    assert records[0]["fingerprints"]["embedding"] != records[1]["fingerprints"]["embedding"]
    assert "--patch-tokens" in sharded.run_failing(*TRAIN_ARGS, "--patch-tokens", status=2)


def test_shards_smaller_than_the_input_are_reported(sharded, hub_model_directory, siglip_directory):
    train_args = (*TRAIN_ARGS, "--method", "support-only", "--backbone")
    for arguments in [(*train_args, hub_model_directory), (*EVAL_ARGS, "--method", "support-only")]:
        messages = sharded(*arguments).stderr
        assert messages.count("upscales the 32-pixel images of these shards to 48 pixels") == 1
        assert "--size 48" in messages
    assert "upscales" not in sharded(*train_args, siglip_directory).stderr

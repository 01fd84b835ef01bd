"""Whatever a custom method declares or overrides, it gets the right inputs, training and baseline."""

import json
import shutil
import textwrap

import pytest
import safetensors.torch

from auxbench import api
from auxbench.episodes.base_split import split_base_images
from auxbench.runtime.registry import METHODS
from auxbench.shards.read import Shards
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, read_weights
from tests.test_protocols import open_shards

IMPORTS = """
from dataclasses import replace
import torch
from auxbench.model.methods import Method, cosines
from auxbench.model.methods.basic import Basic
from auxbench.model.methods.meta_inc import MetaInc
from auxbench.model.methods.simpleshot import SimpleShot
from auxbench.model.methods.support_only import SupportOnly
"""
EVAL_ARGS = ("eval", *SMOKE_EVAL_ARGS, "--shots", 1)


@pytest.fixture
def write_method(tmp_path):
    def write_source(source):
        (path := tmp_path / "custom.py").write_text(f"{IMPORTS}{textwrap.dedent(source)}\nMETHOD = Custom\n")
        return path

    return write_source


@pytest.mark.parametrize("name", METHODS.list_names())
def test_built_in_method_satisfies_the_contract(name):
    assert {"episode-independence", "way-order", "query-order"} <= set(api.check_method(name))


@pytest.mark.parametrize("name", ["prior", "gp-prior", "inc-prior"])
def test_prior_satisfies_the_contract_with_every_component(name):
    class AllComponents(METHODS.load(name)):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for buffer_name, buffer in self.named_buffers():
                if buffer_name.endswith("parts"):
                    buffer.fill_(3)

    assert "way-order" in api.check_method(AllComponents)


FAULTY_METHOD = """
    class Custom(Method):
        {attribute}

        def __init__(self, channels):
            super().__init__(channels)
            self.scale, self.offset = torch.nn.Parameter(torch.zeros(())), torch.randn(channels, 1, 1)

        def forward(self, batch):
            queries, centroids = batch.queries, batch.support.mean(dim=2)
            return {logits}
"""


@pytest.mark.parametrize(
    ("check", "attribute", "logits"),
    [
        ("logits", "", "cosines(queries, centroids).mT"),
        ("episode-shapes", "", "cosines(queries.squeeze(), centroids.squeeze())"),
        ("inputs-unchanged", "", "cosines(queries.mul_(2), centroids)"),
        ("repeatable", "", "cosines(torch.dropout(queries, 0.5, True), centroids)"),
        ("episode-independence", "", "cosines(queries, centroids - centroids.mean(dim=(0, 1)))"),
        ("way-order", "", "cosines(queries, centroids - centroids[:, :1] / 2)"),
        ("query-order", "", "cosines(queries, centroids).cumsum(dim=1)"),
        ("query-independence", "", "cosines(queries - queries.mean(dim=1, keepdim=True), centroids)"),
        ("empty-pool", "uses_pool = True", "cosines(queries, batch.pseudo.sum(dim=2) / batch.present.sum())"),
        ("zero-shots", "supports_zero_shots = True", "cosines(queries, centroids)"),
        ("support-padding", "supports_variable_shots = True", "cosines(queries, centroids + 1)"),
        ("gradients", "needs_training = True", "self.scale.sqrt() * cosines(queries, centroids)"),
        ("checkpoint", "", "cosines(queries + self.offset, centroids)"),
    ],
)
def test_check_method_names_the_violated_rule(write_method, check, attribute, logits):
    with pytest.raises(api.AuxbenchError, match=f"\n- {check}: "):
        api.check_method(write_method(FAULTY_METHOD.format(attribute=attribute, logits=logits)))


def test_check_method_names_an_unknown_input(write_method):
    with pytest.raises(api.UsageError, match="Did you mean 'feature-mean'"):
        api.check_method(write_method(FAULTY_METHOD.format(attribute='inputs = ("feature_mean",)', logits=0)))


def test_overridden_baseline_does_not_replace_support_only(trained, write_method):
    path = write_method("""
        class Inverted(SupportOnly):
            def forward(self, batch):
                return -super().forward(batch)

        class Custom(SupportOnly):
            def baseline(self):
                return Inverted(0)
    """)
    [expected] = trained.run_json(*EVAL_ARGS, "--method", "support-only")
    for methods in ([path, "support-only"], ["support-only", path]):
        records = trained.run_json(*EVAL_ARGS, "--method", methods[0], "--method", methods[1])
        by_method = {record["method"]: record for record in records}
        assert by_method["support-only"] == expected
        assert by_method["custom.py"]["gain"] > 0.9 * expected["accuracy"]


def test_reading_an_image_that_was_not_embedded_is_an_error(trained, write_method):
    path = write_method("""
        class Custom(SupportOnly):
            def baseline(self):
                return Basic(0)
    """)
    assert "is not among the embedded images" in trained.run_failing(*EVAL_ARGS, "--method", path)


def test_feature_mean_is_the_same_in_training_and_evaluation(trained, write_method, tmp_path):
    path = write_method(f"""
        class Custom(SimpleShot):
            needs_training = True

            def __init__(self, channels):
                super().__init__(channels)
                self.scale = torch.nn.Parameter(torch.tensor(1.0))

            def forward(self, batch):
                with open({str(tmp_path / "means.txt")!r}, "a") as stream:
                    print(batch.feature_mean.tolist(), file=stream)
                return self.scale * super().forward(batch)
    """)
    trained("train", *SMOKE_TRAIN_ARGS, "--method", path, "--method-steps", 1)
    trained(*EVAL_ARGS, "--method", path)
    means = (tmp_path / "means.txt").read_text().splitlines()
    assert len(means) >= 3  # a training step, its validation, and the evaluation
    assert len(set(means)) == 1


@pytest.mark.parametrize(("setting", "flags"), [("transductive", ()), ("semi", ("--unlabelled", 2))])
def test_trainable_method_gets_unlabelled_images_in_training(trained, write_method, setting, flags):
    path = write_method(f"""
        class Custom(Method):
            settings = ({setting!r},)
            needs_training = True

            def __init__(self, channels):
                super().__init__(channels)
                self.weight = torch.nn.Parameter(torch.tensor(0.5))

            def forward(self, batch):
                assert batch.is_transductive == {setting == "transductive"}
                mean = self.weight * batch.unlabelled.mean(dim=1, keepdim=True)
                return 10 * cosines(batch.queries - mean, batch.support.mean(dim=2) - mean)
    """)
    _, checkpoint = trained.run_json("train", *SMOKE_TRAIN_ARGS, "--method", path)
    assert safetensors.torch.load_file(checkpoint)["weight"] != 0.5
    [record] = trained.run_json(*EVAL_ARGS, "--method", path, "--setting", setting, *flags)
    assert record["accuracy"] > 50


def test_parameters_of_a_meta_inc_subclass_are_trained(sharded, write_method):
    path = write_method("""
        class Custom(MetaInc):
            def __init__(self, channels, base_classes=0):
                super().__init__(channels, base_classes)
                self.novel_bias = torch.nn.Parameter(torch.tensor(0.0))

            def forward(self, batch):
                logits = super().forward(batch)
                return logits + self.novel_bias * (torch.arange(logits.shape[-1]) < batch.support.shape[1])
    """)
    shared_checkpoints = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--method", "meta-inc")
    checkpoints = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--method", path)
    assert not set(checkpoints) & set(shared_checkpoints)
    assert safetensors.torch.load_file(checkpoints[1])["novel_bias"] != 0
    arguments = (*EVAL_ARGS, "--method", path, "--setting", "incremental", "--queries", 1)
    assert sharded.run_json(*arguments)[0]["checkpoint"] in checkpoints[1]
    path.write_text(path.read_text() + "# changed\n")
    assert "stale" in sharded.run_failing(*arguments)


META_INC_SUBCLASS = """
    from auxbench.model.methods.inc_prior import IncPrior

    class Custom({parent}):
        {attribute}

        def __init__(self, channels, base_classes=0):
            super().__init__(channels, base_classes)
            self.weight = torch.nn.Parameter(torch.tensor(0.5))

        def forward(self, batch):
            return super().forward(replace(batch, queries=batch.queries - self.weight * {offset}))
"""


@pytest.mark.parametrize(
    ("attribute", "offset"),
    [
        ('inputs = ("feature-mean",)', "batch.feature_mean[:, None, None]"),
        ('settings = ("transductive",)', "batch.unlabelled.mean(dim=1, keepdim=True)"),
    ],
)
def test_meta_training_supplies_inputs_without_base_test_images(sharded, write_method, monkeypatch, attribute, offset):
    read_indices, read_images = set(), Shards.read_images

    def record_and_read_images(shards, indices):
        read_indices.update(indices.tolist())
        return read_images(shards, indices)

    monkeypatch.setattr(Shards, "read_images", record_and_read_images)
    path = write_method(META_INC_SUBCLASS.format(parent="MetaInc", attribute=attribute, offset=offset))
    _, checkpoint = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--method", path)
    assert safetensors.torch.load_file(checkpoint)["weight"] != 0.5
    test_indices = {
        index for shard in split_base_images(open_shards(sharded)).test for index in shard.list_image_indices()
    }
    assert read_indices and test_indices and not read_indices & test_indices


def test_meta_training_rejects_an_input_from_the_pool(sharded, write_method):
    path = write_method(META_INC_SUBCLASS.format(parent="IncPrior", attribute="", offset=1))
    assert "the input related-classes" in sharded.run_failing("train", *SMOKE_TRAIN_ARGS, "--method", path, status=2)


@pytest.mark.slow
def test_base_classes_in_the_pool_give_no_pseudo_shots(cli, sources, write_method):
    path = write_method("""
        class Custom(MetaInc):
            uses_pool = True

            def forward(self, batch):
                assert batch.present.numel() and not batch.present.any()
                return super().forward(batch)
    """)
    pool = cli.workspace / "base_pool"
    for name in ("teapot", "banjo"):
        shutil.copytree(sources / "images" / name, pool / name)
    cli.build_levels(sources, aux=[pool])
    cli.shard("--workers", 1)
    cli("train", *SMOKE_TRAIN_ARGS, "--method", path)
    [record] = cli.run_json(*EVAL_ARGS, "--method", path, "--setting", "incremental", "--queries", 1)
    assert record["episodes"]


def test_method_can_stop_after_pretraining(sharded, write_method):
    path = write_method("""
        class Custom(MetaInc):
            backbone_stages = ("pretraining",)
    """)
    checkpoints = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--method", path)
    [record] = sharded.run_json(*EVAL_ARGS, "--method", path, "--setting", "incremental", "--queries", 1)
    assert record["checkpoint"] in checkpoints[1]


def test_method_without_a_base_classifier_is_not_scored_on_base_classes(trained, write_method):
    path = write_method("""
        class Custom(SupportOnly):
            settings = ("incremental",)
    """)
    message = trained.run_failing(*EVAL_ARGS, "--method", path, "--setting", "incremental", status=2)
    assert "scores images of the training classes" in message


@pytest.mark.parametrize("spelling", ["logit_sign", "logit-sign"])
def test_option_with_an_underscore_can_be_set(trained, write_method, spelling):
    path = write_method("""
        class Custom(SupportOnly):
            defaults = {"logit_sign": 1}

            def forward(self, batch):
                return (2 * self.options["logit_sign"] - 1) * super().forward(batch)
    """)
    [record] = trained.run_json(*EVAL_ARGS, "--method", path, "--option", f"{spelling}=0")
    assert record["options"] == {"logit_sign": 0}
    assert record["accuracy"] < 10


def test_incremental_checkpoints_are_shared_between_benchmarks(sharded, sources):
    [backbone_path, _] = sharded.run_json("train", *SMOKE_TRAIN_ARGS, "--method", "meta-inc")
    sharded.build_levels(sources, "--name", "variant", "--max-prune", 0.5)
    sharded.shard()
    result = sharded("train", *SMOKE_TRAIN_ARGS, "--method", "meta-inc", "--json")
    assert "already trained" in result.stderr
    assert "Pre-training" not in result.stderr
    copied_paths = sorted(sharded.workspace.glob("runs/variant/*.safetensors"))
    assert sorted(json.loads(result.stdout)) == list(map(str, copied_paths))
    assert {path.name: path.read_bytes() for path in copied_paths}.items() <= read_weights(sharded).items()
    assert copied_paths[1].name in backbone_path

"""The Python API, the option declarations, and the examples in the documentation."""

import inspect
import re
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from auxbench import api
from auxbench.cli import main
from auxbench.config.benchmark import ShardConfig
from auxbench.config.evaluation import EvalConfig
from auxbench.config.training import TrainConfig
from tests.helpers import CHECKOUT, SMOKE_EVAL_ARGS, SPLITS, invoke_cli, make_image


def read_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_api_page_examples_run(mutable_sources, monkeypatch, capsys):
    monkeypatch.chdir(mutable_sources)
    for example in read_examples("docs/api.md", "python"):
        exec(example, namespace := {})
    assert re.search(r"\| prior +\|", capsys.readouterr().out)
    assert namespace["loss"] < np.log(5)


@pytest.mark.slow
def test_tutorial_commands_run(mutable_sources, hub_model_directory, monkeypatch):
    """Uses synthetic images, short training and a small stub of the Hugging Face model."""
    monkeypatch.chdir(mutable_sources)
    for name in ("my_photos", "new_photos", "more_photos"):
        (mutable_sources / name).symlink_to("images")
    monkeypatch.setattr("auxbench.model.classifier.commands.DEFAULT_FIT_BACKBONE", str(hub_model_directory))
    extra_flags = {
        "build-levels": "--min-images 2",
        "shard": "--size 32",
        "train": "--preset smoke --steps 4 --method-steps 2",
        "eval": "--episodes 10 --queries 2",
    }
    lines = [line for example in read_examples("docs/tutorial.md", "sh") for line in example.splitlines()]
    for _, command, *flags in (shlex.split(line, comments=True) for line in lines):
        invoke_cli(command, *flags, *extra_flags.get(command, "").split())
    assert (mutable_sources / "report.html").exists()


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in CHECKOUT.glob("docs/*.md"))])
def test_documented_flags_and_links_exist(page):
    text = (CHECKOUT / page).read_text()
    for command, arguments in re.findall(
        r"(?:^|`|-m )auxbench ([a-z-]+)([^`\n#]*)",
        "\n".join(read_examples(page, "sh") + re.findall("`.*?`", text)),
        re.MULTILINE,
    ):
        flags = (
            {flag for parameter in main.commands[command].params for flag in parameter.opts}
            if command in main.commands
            else set()
        )
        assert command in main.commands or command == "--help"
        assert set(re.findall(r"--[a-z-]+", arguments)) <= flags | {"--help"}
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = (CHECKOUT / page).parent / target if target else CHECKOUT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", main.commands)
def test_each_command_has_an_example_and_an_api_function(name):
    assert f"Example: auxbench {name}" in invoke_cli(name, "--help").stdout
    function = getattr(api, {"eval": "evaluate"}.get(name, name).replace("-", "_"))
    flags = {parameter.name for parameter in main.commands[name].params if parameter.expose_value}
    cli_only_flags = {"as_json", "output_format", "show", "dry_run", "shards", "names"}
    assert flags - cli_only_flags <= inspect.signature(function).parameters.keys()


@pytest.mark.parametrize("name", [name for name in api.__all__ if name.islower()])
def test_api_docstring_names_every_parameter(name):
    function = getattr(api, name)
    assert function.__name__ == name
    for parameter in inspect.signature(function).parameters:
        assert re.search(rf"^ +\*?{parameter}: |`{parameter}`", function.__doc__, re.MULTILINE), parameter


@pytest.mark.parametrize(
    ("command", "config_class", "name", "value", "message"),
    [
        ("train", TrainConfig, "level", 4, "--level must be from 0 to 3, not 4."),
        ("train", TrainConfig, "pseudo_classes", 9, "--pseudo-classes must be from 1 to 8, not 9."),
        ("train", TrainConfig, "device", "gpu", "--device must be cpu, cuda or cuda:N, not 'gpu'."),
        ("train", TrainConfig, "method", "pryor", "Unknown --method 'pryor'. Did you mean 'prior'?"),
        ("shard", ShardConfig, "max_skipped", float("nan"), "--max-skipped must be from 0 to 1, not nan."),
        ("eval", EvalConfig, "episodes", 1, "--episodes must be from 2 to 100,000, not 1."),
    ],
)
def test_every_entry_point_enforces_a_constraint(cli, command, config_class, name, value, message):
    key = name.replace("_", "-")
    assert message in cli.run_failing(command, f"--{key}", value, status=2)
    assert message in cli.run_failing("run", "demo", "--dry-run", "--set", f"{command}.{key}={value}", status=2)
    with pytest.raises(api.UsageError, match=re.escape(message)):
        getattr(api, {"eval": "evaluate"}.get(command, command))(cli.workspace, **{name: value})
    with pytest.raises(api.UsageError, match=re.escape(message)):
        config_class(**{name: value})


def test_help_and_default_configs_do_not_import_pydantic():
    script = (
        "import sys; from auxbench.cli import main; from auxbench.config.benchmark import ShardConfig; "
        "main(['shard', '--help'], standalone_mode=False); ShardConfig(); print(*sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"pydantic", "pydantic_core"} & set(process.stdout.split())


def test_api_function_matches_command_output(trained):
    options = {"episodes": 20, "queries": 4, "device": "cpu", "method": "basic", "shots": [1, 5]}
    assert api.evaluate(trained.workspace, **options) == trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "basic")
    with pytest.raises(api.UsageError, match="Did you mean 'episodes'"):
        api.evaluate(trained.workspace, epsodes=3)
    with pytest.raises(api.UsageError, match="shots: Input should be a valid integer"):
        api.evaluate(trained.workspace, shots="few")


def test_episode_dataset_matches_exported_episodes(sharded):
    shape = {"level": 1, "shots": 2, "queries": 3, "episodes": 4}
    exported = pd.read_parquet(api.episodes(sharded.workspace, **shape))
    loader = torch.utils.data.DataLoader(api.episode_dataset(sharded.workspace, **shape), batch_size=None)
    for episode, row in zip(loader, exported.itertuples(), strict=True):
        assert episode["classes"] == list(row.classes)
        assert sorted(episode["labels"].tolist()) == np.repeat(range(5), 3).tolist()
        for key, images, files in (
            ("support", episode["support"][4], row.support[4]),
            ("pseudo", episode["pseudo"][0], row.pseudo_shots[0]),
        ):
            expected = [make_image(file.partition("/")[0], int(file[-6:-4])) for file in files]
            np.testing.assert_array_equal((images * 255).round().movedim(1, -1), expected, key)
    train_episodes = api.episode_dataset(sharded.workspace, split="train", **shape)
    assert {name for episode in train_episodes for name in episode["classes"]} <= set(SPLITS["train"])

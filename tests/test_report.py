"""Tests of `report`, `status`, result records, and the marking of pretrained backbones."""

import csv
import io
import json
import re
import shlex
import shutil
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import pytest

from auxbench.model.evaluation.records import ResultRecord
from auxbench.report.markup import format_latex_table, format_markdown_table
from auxbench.report.tables import format_table
from tests.helpers import SMOKE_EVAL_ARGS, SMOKE_TRAIN_ARGS, SPLITS, make_image

MARKUP_NAME = "=<img src=x>|_$&\\{x}"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_images(self, alt_prefix=""):
        return [
            attributes for tag, attributes in self.tags if tag == "img" and attributes["alt"].startswith(alt_prefix)
        ]


def read_csv_report(cli):
    return list(csv.DictReader(io.StringIO(cli("report", "--format", "csv").stdout)))


@pytest.fixture
def released_results():
    """The content of the result files in the stored version 1 workspace."""
    with zipfile.ZipFile(Path(__file__).with_name("stored") / "version-1.zip") as archive:
        return [json.loads(archive.read(name)) for name in archive.namelist() if re.match(r"results/.*json", name)]


def test_result_record_preserves_keys_order_and_values(released_results):
    reordered = dict(reversed(released_results[0].items())) | {"imbalance": 2, "unknown_key": {"values": [1, 2.0]}}
    for content in (*released_results, reordered):
        assert json.dumps(ResultRecord.from_json(content).to_json()) == json.dumps(content)


def test_invalid_result_file_is_reported_with_its_key(cli, released_results):
    path = cli.workspace / "results" / "invalid.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(released_results[0] | {"accuracy": "high"}))
    assert "invalid.json: key 'accuracy' is invalid" in cli.run_failing("report")
    path.write_text('{"format_version": 1}')
    assert "invalid.json: key 'dataset' is missing" in cli.run_failing("report")


def test_tables_do_not_parse_numeric_text():
    rows = [{"name": "007", "score": "1.50", "images": 1200}, {"name": "1e3", "score": "2.00", "images": 5}]
    assert format_table(rows).splitlines() == [
        "name    score      images",
        "007     1.50        1,200",
        "1e3     2.00            5",
    ]
    assert "| 007    | 1.50    | 1200     |" in format_markdown_table("Title", rows)
    assert "\\midrule\n007    & 1.50    & 1200     \\\\\n" in format_latex_table("Title", rows)


def test_tables_escape_control_characters():
    assert format_table([{"name": "a\nb\x1b[31m"}]).splitlines() == ["name", r"a\nb\x1b[31m"]


def test_html_report_is_complete_and_self_contained(trained):
    assert "auxbench eval" in trained.run_failing("report")
    records = trained.run_json("eval", *SMOKE_EVAL_ARGS)
    path = trained.workspace / "report.html"
    assert trained("report").stdout.strip() == str(path)
    page = ParsedPage(path)
    assert all(f"{record['accuracy']:.2f} ± {record['ci95']:.2f}" in page.text for record in records)
    assert "Ancestors of test classes" in page.text
    image_counts = [len(page.find_images(prefix)) for prefix in ("Accuracy plot", "Training curve", "mask")]
    assert image_counts == [2, 2, len(SPLITS["test"])]
    assert all(image["src"].startswith("data:image/") for image in page.find_images())
    assert not {"script", "link"} & {tag for tag, _ in page.tags}
    shutil.rmtree(trained.shards)
    trained("report")
    assert "auxbench shard" in ParsedPage(path).text


def test_confusion_counts_match_the_accuracy(trained):
    for record in trained.run_json("eval", *SMOKE_EVAL_ARGS, "--ways", 3, "--imbalance", 2):
        confusions = json.loads((trained.workspace / "results" / record["file"]).read_text())["confusions"]
        assert confusions.keys() == set(SPLITS["test"])
        assert sum(sum(counts.values()) for counts in confusions.values()) == 20 * 3 * 4
        assert sum(confusions[name].get(name, 0) for name in confusions) / 2.4 == pytest.approx(
            record["accuracy"], abs=1e-3
        )


def test_results_of_different_tasks_are_in_separate_tables(trained):
    baseline_arguments = ("eval", *SMOKE_EVAL_ARGS, "--method", "support-only", "--shots", 1)
    for flags in [
        (),
        ("--method", "basic"),
        ("--ways", 3),
        ("--setting", "transductive"),
        ("--split", "val"),
        ("--seed", 1),
    ]:
        trained(*baseline_arguments, *flags)
    trained("train", *SMOKE_TRAIN_ARGS, "--no-aux")
    trained(*baseline_arguments)
    tables = [row["table"] for row in read_csv_report(trained)]
    assert sorted(map(tables.count, set(tables))) == [1, 1, 1, 1, 3]
    assert trained("report", "--format", "markdown").stdout.count("###") == 5
    assert trained("report", "--format", "latex").stdout.count(r"\begin{tabular}") == 5


def test_names_are_escaped_in_every_format(trained):
    [record] = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--method", "basic", "--shots", 1)
    content = json.loads((path := trained.workspace / "results" / record["file"]).read_text())
    path.write_text(json.dumps(content | {"method": MARKUP_NAME, "confusions": {f"{MARKUP_NAME}!": {"violin": 1}}}))
    trained("report")
    page = ParsedPage(trained.workspace / "report.html")
    assert f"{MARKUP_NAME}!" in page.text and all(attributes.get("src") != "x" for _, attributes in page.tags)
    assert read_csv_report(trained)[0]["method"] == f"'{MARKUP_NAME}"
    assert r"=\<img src=x\>\|\_\$\&\\{x}" in trained("report", "--format", "markdown").stdout
    expected_latex = r"=\textless{}img src=x\textgreater{}\textbar{}\_\$\&\textbackslash{}\{x\}"
    assert expected_latex in trained("report", "--format", "latex").stdout


@pytest.mark.slow
def test_pretrained_backbone_is_marked_and_reported_separately(trained, hub_model_directory):
    for method in ("prior", "masking"):
        trained("train", *SMOKE_TRAIN_ARGS, "--backbone", hub_model_directory, "--level", 1, "--method", method)
    records = trained.run_json("eval", *SMOKE_EVAL_ARGS, "--shots", 1)
    assert all(record["pretrained"] == (record["level"] == 1) for record in records)
    assert next(record["accuracy"] for record in records if record["pretrained"]) > 60
    sections = trained("eval", *SMOKE_EVAL_ARGS, "--shots", 1).stdout.split("not leak-free")
    leak_free_levels, pretrained_levels = (set(re.findall(r"support-only +(\d)", section)) for section in sections)
    assert leak_free_levels == {"0"} != pretrained_levels
    assert {(row["table"], row["pretrained"]) for row in read_csv_report(trained)} == {("1", "False"), ("2", "True")}
    for report_format in ("markdown", "latex"):
        assert trained("report", "--format", report_format).stdout.count("not leak-free") == 1
    assert "not leak-free" in trained("compare", "basic-level0", "basic-level1").stdout
    assert "trains its own backbone" in trained.run_failing(
        "train", *SMOKE_TRAIN_ARGS, "--backbone", hub_model_directory, "--method", "s2i", status=2
    )


@pytest.mark.slow
def test_status_suggests_each_command_from_an_empty_workspace_to_a_report(cli, mutable_sources):
    def get_next_command():
        return shlex.split(cli.run_json("status")["next"])[1:]

    assert get_next_command()[0] == "build-levels" and not cli.workspace.exists()
    cli.build_levels(mutable_sources)
    for command, flags in (
        ("shard", ("--similarity", "wordnet", "--size", 32)),
        ("train", SMOKE_TRAIN_ARGS),
        ("eval", SMOKE_EVAL_ARGS),
    ):
        assert get_next_command()[0] == command
        cli(*get_next_command(), *flags)
    assert get_next_command()[0] == "report" and "stale" not in cli("status").stdout
    make_image("new").save(mutable_sources / "images/banjo/banjo_03.png")
    for command, flags in (("shard", ()), ("train", ()), ("eval", SMOKE_EVAL_ARGS)):
        assert get_next_command()[0] == command and "stale" in cli("status").stdout
        cli(*get_next_command(), *flags)
    assert get_next_command()[0] == "report"

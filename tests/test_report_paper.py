"""Tests of the paper layout of `report`, its filters, and the marks of outside knowledge in tables and plots."""

import base64
import csv
import io
import json
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from auxbench import api
from auxbench.config.report import ReportConfig
from auxbench.report import plots
from auxbench.report.figures import use_plot_style
from auxbench.report.grouping import group_results
from auxbench.report.names import METHOD_NAMES
from auxbench.report.pairing import compute_paired_difference
from auxbench.report.results import format_results
from auxbench.report.selection import select_workspace_results
from auxbench.runtime.registry import METHODS
from auxbench.workspace import Workspace
from tests.test_report import ParsedPage
from tests.test_report_selection import merge_changes

SPECIAL_NAME = 'a_b & 50% {x} #1 $y$ ~^ \\ <i>|*[z]* "q" -- λ'
NO_AUX = {"outside_knowledge": [], "training": {"no_aux": True}, "embedding": "embedding-noaux"}
OVERLAP = {"source": "mini", "status": "overlap", "summary": "2 test classes are training classes of mini."}


@pytest.fixture(scope="module")
def baseline_result():
    with zipfile.ZipFile(Path(__file__).with_name("stored") / "version-1.zip") as archive:
        [name] = [name for name in archive.namelist() if re.match(r"results/.*support-only.*json", name)]
        return json.loads(archive.read(name))


@pytest.fixture
def add_result(cli, baseline_result):
    """A function that writes a result with the given episode accuracies and changes, and returns its content."""
    (directory := cli.workspace / "results").mkdir(parents=True)

    def write_result(method="support-only", accuracies=(40, 50, 60, 70), train_seed=0, **changes):
        file_name = f"toy-{len(list(directory.iterdir())):08d}.json"
        values = {"episode_accuracies": list(map(float, accuracies)), "accuracy": float(np.mean(accuracies))}
        content = baseline_result | values | {"method": method, "episodes": len(accuracies), "file": file_name}
        content = merge_changes(content, {"training": {"seed": train_seed}, "embedding": f"embedding-{train_seed}"})
        content = merge_changes({key: {} for key in changes} | content, changes)
        (directory / file_name).write_text(json.dumps(content))
        return content

    return write_result


def read_cells(cli, *flags):
    return cli.run_json("report", "--layout", "paper", "--format", "csv", *flags)["rows"]


def read_names(cli, *flags):
    return list(dict.fromkeys(cell["name"] for cell in read_cells(cli, *flags)))


def render_table(cli, output_format, *flags):
    return cli("report", "--layout", "paper", "--format", output_format, *flags).stdout


def parse_markdown(text):
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines]


def describe_external(kind, label, checksum):
    return {
        "external": {"kind": kind, "label": label, "file": None, "checksum": checksum},
        "outside_knowledge": ["unknown"],
        "pretrained": True,
        "embedding": f"embedding-{checksum}",
        "training": {"backbone": label, "preset": "unknown", "steps": None},
    }


def test_datasets_and_shots_are_columns_and_seeds_are_averaged(cli, add_result):
    for seed, offset in enumerate((0, 1, 5)):
        add_result("ridge", np.add((40, 50, 60, 70), offset), seed, dataset="cifar-fs")
        add_result("ridge", (80, 80, 90, 90), seed, dataset="cifar-fs", shots=5)
    add_result("ridge", (10, 20, 30, 40, 50), dataset="mini")
    add_result("simpleshot", (0, 0, 0, 0, 0), dataset="mini")
    text = render_table(cli, "markdown")
    # The seeds' means are 55, 56 and 60, with a variance of 7. The interval is 1.96 * sqrt(250 / 5).
    assert parse_markdown(text) == [
        ["Method", "miniImageNet 1-shot", "CIFAR-FS 1-shot", "CIFAR-FS 5-shot"],
        ["SimpleShot", "0.00 ± 0.00<sup>a</sup>", "\N{EN DASH}", "\N{EN DASH}"],
        ["Ridge regression", "**30.00 ± 13.86**<sup>a</sup>", "57.00 ± 2.65", "85.00 ± 0.00"],
    ]
    assert "standard deviation across 3 training seeds" in text and "<sup>a</sup> Mean ± 95% confidence" in text
    _, ridge_row = csv.DictReader(io.StringIO(render_table(cli, "csv")))
    values = [ridge_row[f"cifar-fs 1-shot{suffix}"] for suffix in ("", " sd", " ci95", " seeds")]
    assert values == ["57.0", "2.6458", "12.6517", "3"]


def test_bold_follows_the_paired_interval(cli, add_result):
    add_result("ridge", (20, 40, 60, 80))
    add_result("logistic", (19, 39, 59, 79))  # the unpaired intervals overlap, but it is lower on every episode
    add_result("tim", (30, 25, 70, 55))  # lower by 5, with a paired interval of 17.4
    assert {cell["method"] for cell in read_cells(cli) if cell["is_best"]} == {"ridge", "tim"}
    assert render_table(cli, "latex").count(r"\textbf") == 2
    assert not cli.run_json("compare", "00000000", "00000002")["significant"]


def test_paired_interval_includes_the_variation_across_seeds():
    first = {seed: np.full(4, value) for seed, value in enumerate((51.0, 62.0, 73.0))}
    second = {seed: np.full(4, value) for seed, value in enumerate((50.0, 60.0, 70.0))}
    # Student's t at 2 degrees of freedom is 4.3027. The paired differences have a deviation of 1, and `first` of 11.
    assert compute_paired_difference(first, second) == pytest.approx((2, 4.3027 / 3**0.5), abs=1e-3)
    assert compute_paired_difference(first, {0: second[0]}) == pytest.approx((12, 4.3027 * 11 / 3**0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("changes", "expected_term"),
    [
        ({"training": {"steps": 7}}, "steps 7"),
        ({"training": {"preset": "long"}}, "long preset"),
        ({"training": {"learning_rate": 0.01}}, "learning rate 0.01"),
        ({"training": {"recipe": "backbone.crop=[1, 2], backbone.width=2"}}, "backbone.crop=[1, 2], backbone.width=2"),
        ({"training": {"option": ["c=2"]}}, "training option c=2"),
        ({"training": {"a_later_flag": "x"}}, "a later flag x"),
        ({"training": {"backbone": "resnet12"}}, "ResNet-12"),
        ({"fingerprints": {"objective_code": "abcdef00"}}, "objective version abcdef"),
        ({"options": {"c": 2.0}}, "c 2"),
        ({"tuning": {"options": {"c": [1, 2]}}}, "tuned c"),
        ({"text_model": {"name": "other/model"}}, "text model other/model"),
        ({"cross_domain": OVERLAP}, "trained on mini"),
        ({"level": 1, "training": {"level": 1}}, "(level 1)"),
        ({"outside_knowledge": ["auxiliary-images", "text-model"]}, "auxiliary images + text model"),
    ],
)
@pytest.mark.parametrize("train_seed", [0, 1])
def test_results_with_different_settings_have_separate_rows(cli, add_result, changes, expected_term, train_seed):
    add_result("logistic", options={"c": 1.0})
    add_result("logistic", (1, 2, 3, 4), train_seed, **({"options": {"c": 1.0}} | changes))
    labels = {row[-1].strip("*")[:4]: " ".join(row[:-1]) for row in parse_markdown(render_table(cli, "markdown"))[1:]}
    assert expected_term in labels["2.50"].replace("\\", "") and expected_term not in labels["55.0"]
    assert len(cli.run_json("report", "--format", "csv")["rows"]) == 2


def test_seeds_with_different_tuned_values_share_a_row(cli, add_result):
    for seed, value in enumerate((0.1, 1.0, 1.0)):
        tuning = {"options": {"c": [0.1, 1]}, "retrained": True}
        add_result("ridge", train_seed=seed, options={"c": value}, tuning=tuning, training={"option": [f"c={value}"]})
    assert [(cell["name"], cell["seeds"]) for cell in read_cells(cli)] == [("Ridge regression, tuned c", [0, 1, 2])]
    add_result("ridge", options={"c": 0.1}, tuning={"options": {"c": [0.1, 9]}, "retrained": True})
    assert read_names(cli) == [f"Ridge regression, tuned c, c in [0.1, {value}]" for value in (1, 9)]


def test_weights_for_another_shot_count_are_marked(cli, add_result):
    for shots in (1, 5):
        add_result("masking", shots=shots, checkpoint="masking-1", trained_shots=1)
    assert read_names(cli) == ["Pseudo shots (masking), 1-shot weights"]
    add_result("masking", shots=5, checkpoint="masking-5", trained_shots=5)
    cells = [(cell["name"].partition(")")[2], cell["shots"]) for cell in read_cells(cli)]
    assert cells == [("", 1), ("", 5), (", 1-shot weights", 5)]


def test_a_result_without_auxiliary_images_has_one_row_for_all_levels(cli, add_result):
    for level in (0, 1):
        add_result(level=level, **NO_AUX)
    assert [(cell["name"], cell["level"]) for cell in read_cells(cli)] == [("Nearest mean (cosine)", None)]


def test_external_work_is_averaged_by_label_and_never_replaced(cli, add_result):
    for seed in (0, 1):
        add_result(train_seed=seed, **describe_external("features", "my-net", f"abc{seed}"))
    for shots in (1, 5):
        changes = describe_external("predictions", "theirs", f"def{shots}") | {"embedding": "embedding-theirs"}
        add_result("theirs", shots=shots, **changes)
    cells = [(cell["name"], cell["backbone"], cell["seeds"]) for cell in read_cells(cli)]
    assert cells == [("Nearest mean (cosine)", "my-net", [0, 1]), ("theirs", "", [0]), ("theirs", "", [0])]
    assert "not leak-free" in render_table(cli, "latex") and "preset" not in render_table(cli, "latex")
    add_result(**describe_external("features", "my-net", "edited"))
    assert {"Nearest mean (cosine), version abc0", "Nearest mean (cosine), version edited"} < set(read_names(cli))


def test_the_label_of_external_work_is_in_its_row(cli, add_result):
    add_result(**describe_external("model", "My Conv-4", "abc"))
    assert parse_markdown(render_table(cli, "markdown"))[1] == ["Nearest mean (cosine)", "My Conv-4", "55.00 ± 12.65"]


def test_the_same_weights_under_several_seeds_are_one_run(cli, add_result):
    for seed in range(3):
        add_result(train_seed=seed, embedding="embedding-imported", pretrained=True, training={"backbone": "a/b"})
    assert [(cell["seeds"], cell["sd"]) for cell in read_cells(cli)] == [([0], None)]


@pytest.mark.parametrize(
    ("training", "expected_terms"), [({"level": 2}, ["level 0", "level 2"]), ({"no_aux": True}, ["", "no aux"])]
)
def test_external_work_with_different_pools_is_not_averaged(cli, add_result, training, expected_terms):
    add_result(**describe_external("checkpoint", "theirs", "abc"))
    add_result(train_seed=1, **merge_changes(describe_external("checkpoint", "theirs", "def"), {"training": training}))
    assert [name.partition(", ")[2] for name in read_names(cli)] == expected_terms


def test_a_benchmark_name_is_not_a_formula_in_the_csv_header(cli, add_result):
    add_result(dataset="=1+1")
    assert ",'=1+1 1-shot," in render_table(cli, "csv")


def test_a_flag_of_one_pretrained_backbone_is_not_taken_as_shared(cli, add_result):
    for index, flags in enumerate(({}, {"patch_tokens": True})):
        changes = {"outside_knowledge": ["pretrained-image-model"], "embedding": f"embedding-{index}"}
        add_result(pretrained=True, training={"backbone": "owner/model"} | flags, **changes)
    assert read_names(cli) == ["Nearest mean (cosine)", "Nearest mean (cosine), patch tokens"]


def test_fine_tuning_runs_with_different_learning_rates_are_not_averaged(cli, add_result):
    for seed, rate in enumerate((0.1, 0.2)):
        add_result(train_seed=seed, pretrained=True, training={"backbone": "net.py", "learning_rate": rate})
    assert read_names(cli) == [f"Nearest mean (cosine), learning rate {rate}" for rate in (0.1, 0.2)]


def test_compare_finds_external_work_by_its_label(cli, add_result):
    for label, seed in (("my_net", 0), ("my_net", 1), ("other", 0)):
        add_result("ridge", train_seed=seed, **describe_external("features", label, f"{label}{seed}"))
    comparison = cli.run_json("compare", "Ridge regression, my_net, seed 1, 1-shot", "other")
    assert [comparison[key]["file"] for key in ("first", "second")] == ["toy-00000001.json", "toy-00000002.json"]


def test_different_episodes_give_separate_tables(cli, add_result):
    add_result(accuracies=(1, 2))
    add_result("ridge")
    add_result("tim", split="val")
    result = cli("report", "--layout", "paper", "--format", "latex", "--label", "tab:main")
    assert re.findall(r"\\label\{(.*)\}", result.stdout) == ["tab:main", "tab:main-2"]
    assert "they form 2 tables" in result.stderr and "only with --split val" in result.stderr
    assert [(cell["table"], cell["method"]) for cell in read_cells(cli)] == [(1, "ridge"), (2, "support-only")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--method TIM --method dir/own.py", "tim own.py"),
        ("--min-episodes 4 --shots 1", "support-only ridge own.py"),
        ("--shots 5", "tim"),
        ("--dataset mini", "own.py"),
        ("--split val", "logistic"),
        ("--setting transductive", "tim"),
        ("--ways 3", "basic"),
        ("--preset long", "ridge own.py"),
        ("--backbone my-net", "own.py"),
        ("--level 1", "support-only basic own.py"),
        ("--exclude basic --exclude 00000001 --exclude tim", "support-only own.py"),
        ("--where training.learning-rate=1e-2", "ridge"),
        ("--where training.learning_rate=None --where ways!=3 --where shots=1", "support-only own.py"),
        ("--where method=tim --where method=basic", "tim basic"),
        ("--where options.c=2 --shots 1 --ways 5", "support-only own.py"),
    ],
)
def test_filters_select_results(cli, add_result, flags, expected):
    add_result(**NO_AUX)
    add_result("ridge", training={"preset": "long", "learning_rate": 0.01}, options={"c": 1.0})
    add_result("tim", shots=5, setting="transductive")
    add_result("basic", (1, 2), ways=3, level=1)
    add_result("logistic", split="val")
    add_result("own.py", dataset="mini", **describe_external("features", "my-net", "abc"))
    assert {cell["method"] for cell in read_cells(cli, *flags.split())} == set(expected.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--layout paper --method rigde", "Did you mean 'ridge'?"),
        ("--shots 5", "No result matches"),
        ("--where training.stepz=1", "Did you mean 'training.steps'?"),
        ("--where steps", "KEY=VALUE"),
        ("--layout paper --name rigde=Ours", "Did you mean 'ridge'?"),
        ("--layout paper --name ridge", "NAME=TEXT"),
        ("--layout paper --name ridge=A --name ridge=B", "is repeated"),
        ("--layout paper --name ridge=A --name tim=A", "would both be labelled 'A'"),
        ("--layout paper --label a}b", "ASCII letters"),
        ("--caption Text", "--caption requires --layout paper"),
    ],
)
def test_invalid_options_are_reported(cli, add_result, flags, expected):
    add_result("ridge")
    add_result("tim")
    assert expected in cli.run_failing("report", *flags.split(), status=2)


def test_names_order_and_format_through_the_api(cli, add_result, tmp_path):
    add_result("ridge")
    add_result("tim")
    add_result("tim", training={"steps": 7})
    names = ["ridge = Ours (k=1)", "toy=Toy set", "00000002=TIM, short"]
    path = tmp_path / "table.md"
    api.report(
        cli.workspace, layout="paper", method=["tim", "ridge"], name=names, caption="Main", dataset=None, out=path
    )
    heading, *rows = parse_markdown(path.read_text())
    assert path.read_text().startswith("### Main\n") and heading[-1] == "Toy set 1-shot"
    assert [row[0].partition(", steps")[0] for row in rows] == ["TIM", "TIM, short", "Ours (k=1)"]


def test_every_built_in_method_has_a_distinct_display_name():
    assert set(METHODS.list_names()) <= METHOD_NAMES.keys() and len(set(METHOD_NAMES.values())) == len(METHOD_NAMES)


@pytest.mark.parametrize("layout", ["detailed", "paper"])
@pytest.mark.parametrize("output_format", ["markdown", "latex", "csv"])
def test_every_table_marks_outside_knowledge_and_overlap(cli, add_result, layout, output_format):
    add_result(**NO_AUX)
    add_result("ridge", outside_knowledge=["text-model"])
    add_result("tim", cross_domain=OVERLAP)
    text = cli("report", "--layout", layout, "--format", output_format).stdout
    assert re.search(r"(ridge|Ridge).*text model", text) and re.search(r"(support-only|cosine).*none", text)
    assert OVERLAP["summary"] in text


def test_terminal_output_marks_results_and_explains_protonet(cli, add_result):
    records = [add_result("protonet", outside_knowledge=[]), add_result("basic"), add_result(cross_domain=OVERLAP)]
    text = format_results(records)
    assert re.search(r"protonet .* none .*\nbasic .* auxiliary images ", text) and OVERLAP["summary"] in text
    assert "protonet applies ProtoNet's classifier to a backbone that was not trained on episodes" in text
    assert "Outside knowledge: none." in format_results(records[:1])
    comparison = cli("compare", "00000000", "00000002").stdout
    assert re.search(r"A .* none +leak-free\nB .* auxiliary images +overlap: not leak-free\n2 test classes", comparison)


def test_custom_names_stay_text_in_the_page(cli, add_result):
    add_result("ridge")
    add_result("tim", (1, 2, 3, 4))
    cli("report", "--layout", "paper", "--name", f"ridge={SPECIAL_NAME}", "--caption", f"<b>{SPECIAL_NAME}")
    page = ParsedPage(cli.workspace / "report.html")
    tags = [tag for tag, _ in page.tags]
    assert page.text.count(SPECIAL_NAME) == 2 and tags.count("strong") == 1 and not {"b", "i"} & set(tags)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_and_fits_the_line(cli, add_result, tmp_path):
    for dataset in ("mini", "tiered", "cifar-fs", "fc100"):
        for method in ("ridge", "alpha-tim"):
            add_result(method, dataset=dataset)
    table = render_table(cli, "latex", "--name", f"ridge={SPECIAL_NAME}", "--caption", SPECIAL_NAME)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{table}\\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0 and "Overfull" not in process.stdout, process.stdout


def test_a_method_keeps_its_colour_across_plots(cli, add_result):
    for method, shots in (("basic", 1), ("tim", 1), ("tim", 5)):
        add_result(method, shots=shots)
    add_result("tim", ways=3)
    cli("report")
    images = ParsedPage(cli.workspace / "report.html").find_images("Accuracy plot")
    drawings = [base64.b64decode(image["src"].partition(",")[2]).decode() for image in images]
    colours = [set(re.findall(r"stroke: (#\w+)", drawing)) - {"#000000", "#e8e8e8"} for drawing in drawings]
    assert list(map(len, colours)) == [1, 2, 1] and colours[0] == colours[2] < colours[1]


@pytest.mark.parametrize("levels", [(0,), (0, 1)])
def test_long_labels_do_not_shrink_a_plot(cli, add_result, levels):
    for level in levels:
        for seed in range(3):
            add_result("a_long_method_name_" * 4, train_seed=seed, level=level, training={"recipe": f"key{seed}=1" * 9})
    [group] = group_results(select_workspace_results(Workspace(cli.workspace), ReportConfig()).results)
    with use_plot_style():
        figure = plots.plot_accuracy_by_level(group, 1, plots.assign_styles([group]))
        figure.draw_without_rendering()
    width, height = figure.axes[0].get_window_extent().size / figure.dpi
    assert width > 2.4 and height > 1.8 and figure.get_tightbbox().width <= figure.get_figwidth()

"""`eval --replay` on files that other tools have converted or edited."""

import json

import pytest

REPLAY_ARGS = ("eval", "--device", "cpu", "--method", "basic", "--replay")


@pytest.fixture
def write_episodes(trained, tmp_path):
    path = tmp_path / "episodes.jsonl"
    trained("episodes", "--out", path, "--episodes", 3, "--queries", 4)
    lines = path.read_text().splitlines()

    def write_edited(edit):
        records = list(map(json.loads, lines))
        edit(records)
        path.write_text("\n".join(map(json.dumps, records)))
        return path

    return write_edited


@pytest.mark.parametrize("convert", [str, float])
def test_numbers_may_be_text_or_floats(trained, write_episodes, convert):
    def convert_numbers(records):
        for record in records:
            record.update({field: convert(record[field]) for field in ("format_version", "level", "seed", "episode")})

    expected = trained.run_json(*REPLAY_ARGS, write_episodes(lambda _: None))
    assert trained.run_json(*REPLAY_ARGS, write_episodes(convert_numbers)) == expected


def test_malformed_episodes_are_named(trained, write_episodes):
    edits = {
        "`queries` of record 2 has 3 images for a class": lambda records: records[1]["queries"][2].pop(),
        "record 3 has 4 classes, but record 1 has 5": lambda records: records[2]["classes"].pop(),
        "`support` of record 1 must have a list of names": lambda records: records[0]["support"].pop(),
        "`pseudo_classes` of record 2 differ in length": lambda records: records[1]["pseudo_shots"][0].pop(),
        "record 2 has no `support` field": lambda records: records[1].pop("support"),
        "`level` must be a whole number, not 'low'": lambda records: records[0].update(level="low"),
        "has no `format_version` field": lambda records: records.append([]),
    }
    for expected, edit in edits.items():
        assert expected in trained.run_failing(*REPLAY_ARGS, write_episodes(edit))

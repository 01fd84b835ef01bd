"""Scales the presets and the inference batches down to the test images."""

from auxbench.model.features.extractor import PIXELS_PER_BATCH
from auxbench.model.training import recipes

SMOKE_OVERRIDES = {
    "backbone": {"width": 0.1, "batch_size": 32},
    "end_to_end": {"width": 0.25, "queries": 2},
    "fine_tuning": {"queries": 2},
}
VALIDATION_OVERRIDES = {
    "episodic": {"validation_episodes": 12},
    "validation_fit": {"validation_episodes": 60},
    "meta_training": {"validation_episodes": 8},
    "end_to_end": {"validation_episodes": 4},
    "fine_tuning": {"validation_episodes": 4},
}
PACKAGED_PIXELS_PER_BATCH = PIXELS_PER_BATCH["cpu"]
read_packaged_preset = recipes._read_preset


def read_small_preset(name):
    overrides = recipes.merge_tables(VALIDATION_OVERRIDES, SMOKE_OVERRIDES if name == "smoke" else {})
    return recipes.merge_tables(read_packaged_preset(name), overrides)


def use_small_models(monkeypatch):
    monkeypatch.setattr(recipes, "_read_preset", read_small_preset)
    monkeypatch.setitem(PIXELS_PER_BATCH, "cpu", PACKAGED_PIXELS_PER_BATCH // 4)  # a short batch is padded to this size


def use_packaged_models(monkeypatch):
    read_packaged_preset.cache_clear()  # a cached preset may extend a small one
    monkeypatch.setattr(recipes, "_read_preset", read_packaged_preset)
    monkeypatch.setitem(PIXELS_PER_BATCH, "cpu", PACKAGED_PIXELS_PER_BATCH)

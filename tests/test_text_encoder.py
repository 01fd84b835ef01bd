"""Text encoders: their embeddings, their cache, and the prompts for class names."""

import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given, strategies
from torch.nn import functional

from auxbench.errors import AuxbenchError
from auxbench.model.nn.hub import load_hub_model
from auxbench.model.nn.hub.prompts import format_class_name
from auxbench.model.nn.hub.text_encoder import resolve_text_encoder
from auxbench.model.nn.transforms import normalize_pixels
from tests.helpers import write_files
from tests.text_models import IMAGE_SIZE, MAX_TOKENS, save_tiny_clip, save_tiny_sentence_model, save_tiny_siglip

NAMES = ["001.Black_footed_Albatross", "n02088364"]
PROMPTS = ["a photo of a Black footed Albatross.", "a photo of a beagle."]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("AUXBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def tokenize_texts(directory, texts, **options):
    return transformers.PreTrainedTokenizerFast.from_pretrained(directory)(texts, return_tensors="pt", **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("200.common_yellowthroat", "common yellowthroat"),
        ("007_bat", "bat"),
        ("Tomato___Late_blight", "Tomato Late blight"),
        ("aquarium_fish", "aquarium fish"),
        ("n01532829", "house finch"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("n99999999", "n99999999"),
        ("crane.n.05", "crane"),
        ("AnnualCrop", "Annual Crop"),
        ("McDonald", "McDonald"),
        ("100_dollar_bill", "100 dollar bill"),
        ("3.5_inch_disk", "3.5 inch disk"),
        ("747-400", "747-400"),
        ("007", "007"),
        ("cre\u0300me_bru\u0302le\u0301e", "crème brûlée"),
        ("___", "___"),
    ],
)
def test_class_name_is_formatted_as_words(name, expected):
    assert format_class_name(name) == expected


@given(strategies.text("n01._-/ aZ{}", min_size=1).filter(str.strip))
def test_formatted_class_name_is_never_blank(name):
    assert format_class_name(name).strip()


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_both_towers_match_transformers(family, tmp_path):
    if family == "siglip":
        directory = save_tiny_siglip(tmp_path / family)
        tokens = tokenize_texts(directory, list(map(str.lower, PROMPTS)), padding="max_length", max_length=MAX_TOKENS)
    else:
        tokens = tokenize_texts(directory := save_tiny_clip(tmp_path / family), PROMPTS, padding=True)
    backbone, _ = load_hub_model(str(directory))
    pixels = torch.randint(256, (2, IMAGE_SIZE, IMAGE_SIZE, 3), generator=torch.Generator().manual_seed(0))
    pixel_values = (pixels.permute(0, 3, 1, 2) / 255 - backbone.mean) / backbone.std
    expected = transformers.AutoModel.from_pretrained(directory)(input_ids=tokens.input_ids, pixel_values=pixel_values)

    assert backbone.text_tower.shares_image_space
    torch.testing.assert_close(backbone.text_tower.embed_class_names(NAMES), expected.text_embeds)
    features = backbone(normalize_pixels(pixels), crop=False).flatten(1)
    torch.testing.assert_close(functional.normalize(features), expected.image_embeds)


@pytest.mark.parametrize("pooling", [None, "pooling_mode_mean_tokens", "pooling_mode_cls_token"])
def test_sentence_model_is_pooled_as_its_files_specify(pooling, tmp_path):
    directory = save_tiny_sentence_model(tmp_path / "bert")
    if pooling:
        options = {"word_embedding_dimension": 16, "pooling_mode_max_tokens": False, pooling: True}
        write_files(directory, {"1_Pooling/config.json": json.dumps(options).encode()})
    tokens = tokenize_texts(directory, PROMPTS, padding=True)
    states = transformers.AutoModel.from_pretrained(directory)(**tokens).last_hidden_state
    token_sums = (states * tokens.attention_mask[..., None]).sum(dim=1)
    expected = functional.normalize(states[:, 0] if pooling == "pooling_mode_cls_token" else token_sums)
    encoder = resolve_text_encoder(str(directory), None)
    assert not encoder.shares_image_space
    torch.testing.assert_close(encoder.embed_class_names(NAMES), expected)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("1_Pooling/config.json", '{"pooling_mode_max_tokens": true}', "neither the token mean nor the class token"),
        ("modules.json", '[{"type": "sentence_transformers.models.Dense"}]', "module 'Dense' is not supported"),
        ("config.json", '{"model_type": "vit"}', "model_type 'vit' is neither"),
        ("tokenizer.json", "{", "Cannot load the text model"),
        ("tokenizer.json", "{}", "Cannot load the text model"),
        ("model.safetensors", "", "Cannot load the text model"),
    ],
)
def test_unsupported_or_corrupt_text_model_is_reported(filename, content, message, tmp_path):
    directory = write_files(save_tiny_sentence_model(tmp_path / "bert"), {filename: content.encode()})
    with pytest.raises(AuxbenchError, match=message):
        resolve_text_encoder(str(directory), None).embed_class_names(NAMES)


def test_text_longer_than_the_context_is_truncated(tmp_path):
    encoder = resolve_text_encoder(str(save_tiny_siglip(tmp_path / "siglip")), None)
    torch.testing.assert_close(*encoder.embed_texts(["a" * 1000, "a" * (MAX_TOKENS - 1)]))


def test_cached_embeddings_need_no_model_and_a_changed_model_is_refused(tmp_path):
    directory = save_tiny_siglip(tmp_path / "siglip")
    text_tower = load_hub_model(str(directory))[0].text_tower
    expected = text_tower.embed_class_names(NAMES)
    for change_directory in (lambda path: save_tiny_siglip(path, seed=1), shutil.rmtree):
        change_directory(directory)
        assert torch.equal(text_tower.embed_class_names(NAMES[::-1]), expected.flip(0))
        with pytest.raises(AuxbenchError, match="is missing, or has changed"):
            text_tower.embed_class_names(["violin"])


def test_corrupt_cache_entry_is_recomputed_without_using_the_random_generator(tmp_path, cache_directory):
    encoder = resolve_text_encoder(str(save_tiny_sentence_model(tmp_path / "bert")), None)
    expected = encoder.embed_class_names(NAMES)
    next(cache_directory.rglob("*.safetensors")).write_bytes(b"corrupt")
    generator_state = torch.get_rng_state()
    assert torch.equal(encoder.embed_class_names(NAMES), expected)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_directory_without_a_tokenizer_has_no_text_tower(tmp_path):
    (save_tiny_siglip(tmp_path / "siglip") / "tokenizer.json").unlink()
    assert load_hub_model(str(tmp_path / "siglip"))[0].text_tower is None

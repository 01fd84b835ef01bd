"""Hugging Face backbones: their features, their preprocessing, and what loading one sends to the hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from torch.nn import functional

from auxbench.errors import AuxbenchError
from auxbench.model.nn.device import Device
from auxbench.model.nn.hub import load_hub_model
from auxbench.model.nn.hub.architectures import POOLING_BY_MODEL_TYPE
from auxbench.model.nn.transforms import normalize_pixels
from auxbench.model.runs.checkpoints import BackboneCheckpoint
from auxbench.model.runs.importing import import_backbone
from tests.text_models import CHANNELS, create_random_model, save_tiny_siglip

SIZE = 64
CPU = Device("cpu")
TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = TRANSFORMER | {"image_size": SIZE, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
PYRAMID = STAGES | {"num_attention_heads": [1, 1, 1, 1]}
SWIN = {"image_size": SIZE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
TEXT_AND_VISION = {"text_config": TRANSFORMER | {"vocab_size": 8}, "vision_config": VIT}
CROP = {"size": {"shortest_edge": 73}, "crop_size": {"height": SIZE, "width": SIZE}, "do_center_crop": True}
STRETCH = {"size": {"height": SIZE, "width": SIZE}}
SHORTER_SIDE = {"size": {"shortest_edge": SIZE}}

# model_type: (config options, image processor, its options)
CLASSIFIERS = {
    "beit": (VIT, "Beit", STRETCH),
    "bit": (STAGES | {"embedding_size": 8, "num_groups": 2}, "Bit", CROP),
    "convnext": (STAGES, "ConvNext", SHORTER_SIDE),
    "convnextv2": (STAGES, "ConvNext", {"size": {"shortest_edge": 384}}),
    "cvt": ({"embed_dim": [8, 8, 16], "num_heads": [1, 1, 1], "depth": [1, 2, 3]}, "ConvNext", SHORTER_SIDE),
    "data2vec-vision": (VIT, "Beit", STRETCH),
    "deit": (VIT, "DeiT", CROP | {"size": {"height": 73, "width": 73}}),
    "efficientnet": (
        {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        "EfficientNet",
        STRETCH | {"resample": 0},
    ),
    "focalnet": (STAGES | {"embed_dim": 8, "image_size": SIZE}, "Bit", CROP),
    "hiera": ({"embed_dim": 8, "image_size": [SIZE, SIZE], "depths": [1, 1, 1, 1]}, "Bit", CROP),
    "ijepa": (VIT, "ViT", STRETCH),
    "levit": (
        {"hidden_sizes": [16, 16, 16], "depths": [1, 1, 1], "num_attention_heads": [1, 1, 1], "image_size": SIZE},
        "Levit",
        CROP | SHORTER_SIDE,
    ),
    "mobilenet_v1": ({"depth_multiplier": 0.05}, "MobileNetV1", CROP),
    "mobilenet_v2": ({"depth_multiplier": 0.05}, "MobileNetV2", CROP),
    "mobilevit": ({"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7}, "MobileViT", CROP),
    "mobilevitv2": ({"width_multiplier": 0.125, "n_attn_blocks": [1, 1, 1]}, "MobileViT", CROP),
    "poolformer": (STAGES, "PoolFormer", CROP | SHORTER_SIDE),
    "pvt": (PYRAMID | {"image_size": SIZE}, "Pvt", STRETCH),
    "pvt_v2": (PYRAMID, "Pvt", STRETCH),
    "regnet": (STAGES | {"groups_width": 8}, "ConvNext", SHORTER_SIDE),
    "resnet": (STAGES, "ConvNext", SHORTER_SIDE),
    "segformer": (PYRAMID, "Segformer", STRETCH),
    "siglip": (TEXT_AND_VISION, "Siglip", STRETCH),
    "swiftformer": ({"embed_dims": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}, "ViT", STRETCH),
    "swin": (SWIN, "ViT", STRETCH),
    "swinv2": (SWIN, "ViT", STRETCH),
    "vit": (VIT, "ViT", STRETCH),
    "vit_msn": (VIT, "ViT", STRETCH),
}


def get_class_token(model, inputs):
    return model(inputs).last_hidden_state[:, 0]


def get_token_mean(model, inputs):
    return model(inputs).last_hidden_state.mean(dim=1)


def get_pooler_output(model, inputs):
    return model(inputs).pooler_output


def get_image_features(model, inputs):
    return model.get_image_features(inputs).pooler_output


def get_unmasked_class_token(model, inputs):
    model.config.mask_ratio = 0.0
    return get_class_token(model.vit, inputs)


# (model class, config options, image processor, its options, the documented embedding)
ENCODERS = [
    ("Aimv2VisionModel", VIT, "CLIP", CROP, get_pooler_output),
    ("Aimv2VisionModel", VIT | {"use_head": False}, "CLIP", CROP, get_token_mean),
    ("CLIPModel", TEXT_AND_VISION | {"projection_dim": 12}, "CLIP", CROP, get_image_features),
    ("CLIPVisionModel", VIT, "CLIP", CROP, get_pooler_output),
    ("CLIPVisionModelWithProjection", VIT, "CLIP", CROP, lambda model, inputs: model(inputs).image_embeds),
    ("Dinov2Model", VIT, "Bit", CROP, get_class_token),
    ("Dinov2WithRegistersModel", VIT, "Bit", CROP, get_class_token),
    ("DINOv3ConvNextModel", STAGES, "ViT", STRETCH, get_pooler_output),
    ("DINOv3ViTModel", VIT, "ViT", STRETCH, get_class_token),
    ("SiglipModel", TEXT_AND_VISION, "Siglip", STRETCH, get_image_features),
    ("SiglipVisionModel", VIT, "Siglip", STRETCH, get_pooler_output),
    ("SiglipVisionModel", VIT | {"vision_use_head": False}, "Siglip", STRETCH, get_token_mean),
    ("ViTMAEForPreTraining", VIT | {"decoder_num_hidden_layers": 0}, "ViT", STRETCH, get_unmasked_class_token),
    ("ViTModel", VIT, "ViT", STRETCH, get_class_token),
]


def make_photos(sizes=((150, 100), (91, 140), (120, 120))):
    rng = np.random.default_rng(0)
    return [Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize(size) for size in sizes]


def save_model(directory, model_class, config_options, processor_name, processor_options):
    """Saves a random model, with batch normalization statistics that suit `make_photos`, and its image processor."""
    model = create_random_model(model_class, config_options)
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**processor_options)
    batch_norms = [module for module in model.modules() if hasattr(module, "running_mean")]
    for module in batch_norms:
        module.train().momentum = 1
    if batch_norms:
        with torch.no_grad():
            model(run_processor(processor, make_photos() + [photo.rotate(45) for photo in make_photos()]))
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model.eval().requires_grad_(False), processor


def run_processor(processor, photos):
    return processor(images=photos, return_tensors="pt")["pixel_values"]


def load_backbone(directory):
    return import_backbone(str(directory), directory / "imported", "backbone").load(CPU)


def embed_photos(backbone, photos=None):
    squares = np.stack([backbone.preprocessing.resize_image(photo) for photo in photos or make_photos()])
    return functional.normalize(backbone(normalize_pixels(torch.from_numpy(squares))).flatten(1))


def assert_backbone_matches(directory, expected_inputs, get_embedding, embed=embed_photos):
    """Checks the model's inputs and its features separately, because a random network amplifies 8-bit rounding."""
    backbone, calls = load_backbone(directory), []
    backbone.model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    features = embed(backbone)
    inputs = calls[0]["pixel_values"]
    errors = (inputs - expected_inputs).abs() * 255 * backbone.std
    assert errors.max() < 4
    assert errors.mean() < 0.6
    torch.testing.assert_close(features, functional.normalize(get_embedding(inputs).flatten(1)), atol=1e-4, rtol=0)
    assert torch.equal(features, embed(backbone))


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def vit_directory(tmp_path):
    save_model(tmp_path / "vit", transformers.ViTModel, VIT, "ViT", STRETCH)
    return tmp_path / "vit"


def test_every_supported_model_type_is_tested():
    encoder_types = {getattr(transformers, name).config_class.model_type for name, *_ in ENCODERS}
    assert set(POOLING_BY_MODEL_TYPE) == {*CLASSIFIERS, *encoder_types, "timm_wrapper"}


@pytest.mark.parametrize("model_type", CLASSIFIERS)
def test_features_are_the_input_of_the_classification_head(model_type, tmp_path):
    model_class = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    model_class = model_class[0] if isinstance(model_class, tuple) else model_class
    model, processor = save_model(tmp_path, model_class, *CLASSIFIERS[model_type])
    head_inputs = []
    head = model.head if model_type == "swiftformer" else model.classifier
    head.register_forward_pre_hook(lambda _, inputs: head_inputs.extend(inputs))

    def get_head_input(inputs):
        model(inputs)
        return head_inputs.pop()

    assert_backbone_matches(tmp_path, run_processor(processor, make_photos()), get_head_input)


@pytest.mark.parametrize("encoder", ENCODERS, ids=lambda encoder: encoder[0])
def test_features_are_the_documented_embedding(encoder, tmp_path):
    class_name, *options, get_embedding = encoder
    model, processor = save_model(tmp_path, getattr(transformers, class_name), *options)
    assert_backbone_matches(tmp_path, run_processor(processor, make_photos()), partial(get_embedding, model))


@pytest.mark.parametrize(
    ("class_name", "config_options", "side"),
    [
        ("CLIPModel", TEXT_AND_VISION, 4),
        ("ConvNextModel", STAGES, 2),
        ("DeiTModel", VIT, 4),
        ("Dinov2WithRegistersModel", VIT | {"patch_size": 32}, 2),  # with the other 5 tokens, a square number
        ("SiglipModel", TEXT_AND_VISION, 4),
        ("SwinModel", SWIN, 8),
        ("ViTMAEModel", VIT, 4),
    ],
)
def test_patch_tokens_are_at_the_positions_of_their_pixels(class_name, config_options, side, tmp_path):
    save_model(tmp_path, getattr(transformers, class_name), config_options, "ViT", STRETCH)
    backbone, _ = load_hub_model(str(tmp_path), patch_tokens=True)
    images = torch.zeros(2, 3, SIZE, SIZE)
    images[1, :, : SIZE // side, -SIZE // side :] = 2
    feature_maps = backbone(images)
    assert feature_maps.shape == (2, backbone.channels, side, side)
    assert (feature_maps[1] - feature_maps[0]).norm(dim=0).argmax() == side - 1  # the top right corner


def test_model_without_patch_tokens_is_refused(tmp_path):
    save_model(tmp_path, transformers.PoolFormerForImageClassification, *CLASSIFIERS["poolformer"])
    with pytest.raises(AuxbenchError, match="'poolformer' gives no patch tokens"):
        load_hub_model(str(tmp_path), patch_tokens=True)


def test_whole_image_is_stretched_without_a_crop(tmp_path):
    model, processor = save_model(tmp_path, transformers.Dinov2Model, VIT, "Bit", CROP)
    photo = make_photos()[0]

    def embed_whole_image(backbone):
        images = normalize_pixels(torch.from_numpy(np.array(photo))[None])
        return functional.normalize(backbone(images, crop=False).flatten(1))

    expected_inputs = processor(photo, do_center_crop=False, return_tensors="pt", **STRETCH).pixel_values
    assert_backbone_matches(tmp_path, expected_inputs, partial(get_class_token, model), embed_whole_image)


def test_timm_features_are_its_pre_logits(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet").eval().requires_grad_(False)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected_inputs = torch.stack([transform(photo) for photo in make_photos()])
    assert_backbone_matches(
        tmp_path, expected_inputs, lambda inputs: model.forward_head(model.forward_features(inputs), pre_logits=True)
    )


@pytest.mark.parametrize("shard_size", [32, 84])
@pytest.mark.parametrize(("processor_name", "options"), [("Bit", CROP), ("MobileViT", CROP), ("ViT", STRETCH)])
def test_resize_rule_applies_to_shard_images(processor_name, options, shard_size, tmp_path):
    model, processor = save_model(tmp_path, transformers.Dinov2Model, VIT, processor_name, options)
    squares = make_photos([(shard_size, shard_size)] * 3)

    def embed_squares(backbone):
        return functional.normalize(backbone(normalize_pixels(torch.from_numpy(np.stack(squares)))).flatten(1))

    assert_backbone_matches(tmp_path, run_processor(processor, squares), partial(get_class_token, model), embed_squares)


def test_elongated_image_is_not_resized_in_full(tmp_path):
    save_model(tmp_path, transformers.Dinov2Model, VIT, "Bit", CROP)
    photos = [Image.new("RGB", size, "teal") for size in [(1, 2_000_000), (9, 9)]]
    torch.testing.assert_close(*embed_photos(load_backbone(tmp_path), photos))


@pytest.mark.parametrize(("family", "options"), [("CLIP", CROP), ("Siglip", STRETCH)])
def test_directory_saved_by_a_multimodal_processor_loads(family, options, tmp_path):
    model_class = getattr(transformers, f"{family}Model")
    model, image_processor = save_model(tmp_path, model_class, TEXT_AND_VISION, family, options)
    (tmp_path / "preprocessor_config.json").unlink()
    getattr(transformers, f"{family}Processor")(image_processor, transformers.CLIPTokenizer()).save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    assert_backbone_matches(tmp_path, run_processor(image_processor, make_photos()), partial(get_image_features, model))


@pytest.mark.parametrize(
    ("filename", "changes", "message"),
    [
        ("config.json", {"model_type": "videomae"}, "model_type 'videomae' is not supported"),
        ("config.json", {"num_hidden_layers": 2}, "has no weights for"),
        ("config.json", {"hidden_size": "wide"}, "hidden_size"),
        ("preprocessor_config.json", {"size": {"height": SIZE, "width": 32}}, "ViTImageProcessor is not equivalent"),
        ("preprocessor_config.json", {"do_resize": False}, "ViTImageProcessor is not equivalent"),
        ("preprocessor_config.json", {"resample": 1}, "lanczos"),
        ("preprocessor_config.json", CROP | {"size": {"shortest_edge": 32}}, "padding"),
    ],
)
def test_unsupported_model_is_refused_by_name(vit_directory, filename, changes, message):
    update_json(vit_directory / filename, **changes)
    with pytest.raises(AuxbenchError, match=message):
        load_backbone(vit_directory)


@pytest.mark.parametrize("filename", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_truncated_or_missing_file_is_reported(vit_directory, filename):
    for damage_file in (lambda path: os.truncate(path, 20), os.unlink):
        damage_file(vit_directory / filename)
        with pytest.raises(AuxbenchError, match="Cannot load the backbone"):
            load_backbone(vit_directory)


def test_checksum_that_keys_cached_features_covers_the_preprocessing(vit_directory, tmp_path):
    first, repeated = (import_backbone(str(vit_directory), tmp_path / name, "backbone") for name in "ab")
    update_json(vit_directory / "preprocessor_config.json", **CROP)
    changed = import_backbone(str(vit_directory), tmp_path / "a", "backbone")
    assert (first.name, first.checksum) == (repeated.name, repeated.checksum)
    assert first.checksum != changed.checksum


@pytest.mark.parametrize("is_pooled", [True, False])
def test_checkpoint_without_a_resize_rule_keeps_its_features(is_pooled, tmp_path):
    model, _ = save_model(tmp_path / "vit", transformers.ViTModel, VIT, "Bit", CROP)
    hub_metadata = {"size": SIZE, "mean": [0.5] * 3, "std": [0.25] * 3, "pooled": is_pooled, "channels": 16}
    checkpoint = BackboneCheckpoint(tmp_path, "embedding-0")
    checkpoint.save(  # in the format of 0.2.0
        torch.nn.ModuleDict({"model": model}),
        {"backbone": "owner/vit", "image_size": SIZE, "hub": hub_metadata | {"config": model.config.to_dict()}},
    )
    backbone = import_backbone(str(checkpoint.weights_path), tmp_path / "imported", "backbone").load(CPU)
    squares = torch.from_numpy(np.stack(make_photos([(SIZE, SIZE)] * 3)))
    inputs = (squares.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected = (get_pooler_output if is_pooled else get_class_token)(model, inputs)
    torch.testing.assert_close(backbone(normalize_pixels(squares)).flatten(1), expected, atol=1e-4, rtol=0)
    assert backbone.text_tower is None


COMMIT_HASH = "0123456789" * 4
IMPORT_SCRIPT = """
import sys
from pathlib import Path
from auxbench.errors import AuxbenchError
from auxbench.model.nn.hub import get_text_tower
from auxbench.model.runs.importing import import_backbone
for name in sys.argv[2:]:
    try:
        metadata = import_backbone(name, Path(sys.argv[1]), "backbone").metadata
        print(metadata["revision"])
    except AuxbenchError as error:
        print(error)
print(get_text_tower(metadata).embed_class_names(["beagle"]).shape[1])
"""


class StubHubHandler(BaseHTTPRequestHandler):
    """Serves each subdirectory of `server.root` as the model `owner/<name>`, and records every request."""

    def parse_request(self):
        is_valid = super().parse_request()
        self.server.requests.append((self.command, urlsplit(self.path).path))
        return is_valid

    def do_GET(self):
        status, body = 200, b""
        match urlsplit(self.path).path.split("/")[1:]:
            case ["api", "models", "owner", name, "tree", _]:
                files = [(path.name, path.read_bytes()) for path in (self.server.root / name).iterdir()]
                entries = [
                    {"type": "file", "path": filename, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for filename, data in files
                ]
                body = json.dumps(entries).encode()
            case ["api", "models", "owner", name] | ["api", "models", "owner", name, "revision", _]:
                body = json.dumps({"id": f"owner/{name}", "sha": COMMIT_HASH}).encode()
            case ["owner", name, "resolve", _, filename] if (self.server.root / name / filename).exists():
                body = (self.server.root / name / filename).read_bytes()
            case _:
                status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT_HASH)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_hub_is_only_read_and_revision_is_recorded(vit_directory, tmp_path):
    pickled, unsupported, sharded = (
        shutil.copytree(vit_directory, tmp_path / name) for name in ("bin", "videomae", "big")
    )
    torch.save(safetensors.torch.load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    update_json(unsupported / "config.json", model_type="videomae")
    (sharded / "model.safetensors").unlink()
    transformers.ViTModel.from_pretrained(vit_directory).save_pretrained(sharded, max_shard_size="20KB")
    save_tiny_siglip(tmp_path / "siglip")

    with ThreadingHTTPServer(("127.0.0.1", 0), StubHubHandler) as server:
        server.root, server.requests = tmp_path, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        # As the proxy, the stub would also receive a request to the conversion service, which has its own host.
        environment |= dict.fromkeys(
            ["HF_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], endpoint
        )
        environment["HF_HOME"] = str(tmp_path / "cache")
        environment["AUXBENCH_CACHE"] = str(tmp_path / "auxbench")
        names = ["owner/vit", "owner/big", "owner/siglip", "owner/bin", "owner/videomae"]
        command = [sys.executable, "-c", IMPORT_SCRIPT, tmp_path / "imported", *names]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        server.shutdown()

    assert result.returncode == 0, result.stderr
    *revisions, pickle_error, architecture_error, text_channels = result.stdout.splitlines()
    assert revisions == [COMMIT_HASH] * 3
    assert int(text_channels) == CHANNELS
    assert "owner/bin: it has no model.safetensors" in pickle_error
    assert "'videomae' is not supported" in architecture_error
    assert {method for method, _ in server.requests} <= {"GET", "HEAD"}
    paths = [path for _, path in server.requests]
    assert not [path for path in paths if path.endswith((".bin", "/discussions")) or "/commits/" in path]
    assert not [path for path in paths if "videomae" in path and path.endswith(".safetensors")]
    last_import_index = max(index for index, path in enumerate(paths) if "videomae" in path)
    assert paths.index(f"/owner/siglip/resolve/{COMMIT_HASH}/tokenizer.json") > last_import_index
    assert not [path for path in paths[last_import_index:] if "siglip" in path and COMMIT_HASH not in path]

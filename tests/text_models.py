"""Tiny random text and image models with tokenizers, saved as Hugging Face model directories without network access."""

import string

import torch
import transformers
from tokenizers import Tokenizer, models, processors

IMAGE_SIZE = 32
CHANNELS = 16
MAX_TOKENS = 64
TRANSFORMER = {"hidden_size": CHANNELS, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = TRANSFORMER | {"image_size": IMAGE_SIZE, "patch_size": 8}
VOCABULARY = ["<pad>", "<eos>", "<unk>", *string.ascii_letters, *string.digits, *" .,-"]
TEXT = TRANSFORMER | {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}


def save_tokenizer(directory):
    """Saves a case-sensitive tokenizer with one token for each character."""
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    special_tokens = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)


def create_random_model(model_class, config_options, seed=0):
    """Returns a random model whose output depends on its input, and whose normalization layers are not the identity."""
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**config_options)).eval()
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.numel():
            parameter.data.normal_(std=parameter[0].numel() ** -0.5)
        else:
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model


def save_text_model(directory, model_class, config_options, seed):
    with torch.random.fork_rng([]):
        create_random_model(model_class, config_options, seed).save_pretrained(directory)
    save_tokenizer(directory)
    return directory


def save_tiny_siglip(directory, seed=0):
    """Saves a SigLIP with both towers, for 32-pixel images and with `CHANNELS` channels. Returns `directory`."""
    transformers.SiglipImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}).save_pretrained(directory)
    options = {"text_config": TEXT | {"max_position_embeddings": MAX_TOKENS}, "vision_config": VISION}
    return save_text_model(directory, transformers.SiglipModel, options, seed)


def save_tiny_clip(directory, seed=0):
    """Saves a CLIP with both towers, for 32-pixel images and with 12 projected channels. Returns `directory`."""
    crop_size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 36}, crop_size=crop_size).save_pretrained(directory)
    options = {"text_config": TEXT, "vision_config": VISION, "projection_dim": 12}
    return save_text_model(directory, transformers.CLIPModel, options, seed)


def save_tiny_sentence_model(directory, seed=0):
    """Saves a BERT with `CHANNELS` channels, for `--text-model`. Returns `directory`."""
    return save_text_model(directory, transformers.BertModel, TEXT, seed)

"""The weights that a new run starts from."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deeplab.checkpoints.run_directory import RunDirectory
from deeplab.config import Config, ModelConfig, extract_config
from deeplab.errors import InputError
from deeplab.model.backbones import get_backbone
from deeplab.model.backbones.record import Backbone
from deeplab.model.context import Weights
from deeplab.model.network import LOGITS_BIASES, count_classes
from deeplab.model.weight_files import read_safetensors, read_slim_checkpoint
from deeplab.model.weights import (
    collect_variable_specs,
    create_initial_value,
    get_input_kernel_name,
    select_matching_weights,
)
from deeplab.schemas import Architecture, BandEncoding, Convention
from deeplab.training.band_adaptation import adapt_input_kernel, select_band_statistics

logger = logging.getLogger(__name__)


def download_pretrained_file(backbone: Backbone) -> Path:
    try:
        return backbone.pretrained_file.download()
    except Exception as error:  # urllib's and Hugging Face's errors share no narrower base class
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The ImageNet weights for {backbone.name} could not be downloaded ({cause}). Pass "
            "--weights PATH with a local file, or --weights none to start from scratch. Backbones "
            "such as resnet_v1_50 download from Hugging Face, and resnet_v2_50 from Keras."
        ) from None


class InitialWeights(NamedTuple):
    weights: Weights
    convention: Convention


def read_weights(config: Config, parent: RunDirectory | None = None) -> InitialWeights:
    """`parent` is the run that `config.weights` belongs to, if any."""
    backbone = get_backbone(config.backbone)
    if config.weights == "none":
        return InitialWeights({}, backbone.convention)
    is_imagenet = config.weights == "imagenet"
    path = download_pretrained_file(backbone) if is_imagenet else Path(config.weights)
    if parent:
        weights = (
            parent.checkpoints.load("best").arrays if path.is_dir() else read_safetensors(path)
        )
        return InitialWeights(weights, parent.read_metadata().architecture.convention)
    if path.suffix in backbone.readers:
        return InitialWeights(backbone.readers[path.suffix](path, backbone), backbone.convention)
    if path.suffix == ".safetensors":
        return InitialWeights(read_safetensors(path), backbone.convention)
    weights = read_slim_checkpoint(path)
    return InitialWeights(weights, "classic" if count_classes(weights) else "slim")


def inherit_network(
    config: Config, weights: Weights, parent: RunDirectory | None, has_same_images: bool
) -> Config:
    """Fill the open settings on which a trained head depends. Other images get their own size."""
    if not count_classes(weights):
        return config
    if parent:
        network = parent.read_metadata().architecture
    else:
        network = Architecture(num_classes=1, convention="slim")
    keys = {*ModelConfig.model_fields} - (set() if has_same_images else {"resize", "pool_size"})
    open_keys = [key for key in keys if getattr(config, key) is None]
    return config.model_copy(update={key: getattr(network, key) for key in open_keys})


def complete_weights(
    config: Config,
    class_names: list[str],
    initial: InitialWeights,
    parent: RunDirectory | None = None,
    bands: BandEncoding | None = None,
    class_pixel_counts: list[int] | None = None,
) -> tuple[Architecture, Weights]:
    """Initialize the parts of the network that `initial` does not provide."""
    backbone, is_classic = get_backbone(config.backbone), config.variant == "classic"
    weights, convention = initial
    parent_metadata = parent.read_metadata() if parent else None
    if convention == "classic" and not is_classic:
        raise InputError(f"{config.weights}: contains the classic network. Add --config classic.")
    architecture = extract_config(
        config,
        Architecture,
        num_classes=len(class_names),
        convention="classic" if is_classic else convention,
        **(select_band_statistics(bands, parent_metadata) if bands else {}),
    )
    if parent_metadata and parent_metadata.architecture.decoder and not architecture.decoder:
        raise InputError(f"{config.weights}: has a decoder. Add --set decoder=true.")
    new_parts = {"backbone", "head", "logits"} if config.weights == "none" else {"head", "logits"}
    if num_classes := count_classes(weights):
        new_parts = set()
        parent_names = parent_metadata.encoding.class_names if parent_metadata else class_names
        if (num_classes, parent_names) != (len(class_names), class_names):
            logger.info(f"{config.weights} has other classes, so the logits are reset.")
            new_parts = {"logits"}
    specs = collect_variable_specs(architecture)
    if (name := get_input_kernel_name(specs)) in weights and weights[name].ndim == 4:
        weights[name] = adapt_input_kernel(weights[name], bands, parent_metadata)
    for name, spec in specs.items():
        if spec.role.part in new_parts:
            weights[name] = create_initial_value(name, spec, config.seed)
    if "logits" in new_parts and class_pixel_counts and architecture.head == "light":
        # Start from the class frequencies, which a short run would spend its first steps learning.
        frequencies = np.array(class_pixel_counts) / sum(class_pixel_counts)
        weights[LOGITS_BIASES] = np.log(frequencies + 1e-4)
    weights = select_matching_weights(weights, specs, config.weights)
    if is_classic and backbone.convert_to_classic and new_parts == {"head", "logits"}:
        weights = backbone.convert_to_classic(weights, backbone)
    return architecture, weights

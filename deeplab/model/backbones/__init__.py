"""The backbones. To add a family, write a module that defines BACKBONES and name it in FAMILIES."""

import importlib

from deeplab.errors import InputError
from deeplab.model.backbones.record import Backbone

FAMILIES = ("resnet_v2", "resnet_v1", "convnext", "mobilenet_v3")
BACKBONES: dict[str, Backbone] = {
    backbone.name: backbone
    for family in FAMILIES
    for backbone in importlib.import_module(f"{__name__}.{family}").BACKBONES
}


def get_backbone(name: str) -> Backbone:
    if name not in BACKBONES:
        raise InputError(f"backbone: must be one of {', '.join(BACKBONES)}, not {name!r}.")
    return BACKBONES[name]

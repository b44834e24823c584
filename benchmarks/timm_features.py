"""Checks the backbones against timm itself, on its ImageNet weights.

PYTORCH_PYTHON benchmarks/timm_features.py write features.npz
python benchmarks/timm_features.py compare features.npz
"""

import sys

import numpy as np

# Two images: without AVX-512, oneDNN runs a batch of 1 through its slow reference kernel.
IMAGES = np.random.RandomState(0).normal(size=(2, 224, 288, 3)).astype(np.float32)
TIMM_NAMES = {
    "resnet_v1_18": "resnet18.a1_in1k",
    "resnet_v1_50": "resnet50.a1_in1k",
    "convnext_tiny": "convnext_tiny.fb_in22k",
    "mobilenet_v3_large": "mobilenetv3_large_100.ra_in1k",
}


def write_features(path: str) -> None:
    import timm
    import torch

    features_by_backbone = {}
    for name, timm_name in TIMM_NAMES.items():
        network = timm.create_model(timm_name, pretrained=True).eval()
        if name == "mobilenet_v3_large":
            del network.blocks[-1]  # it only widens the features for the classifier
        features = network.forward_features(torch.from_numpy(IMAGES).permute(0, 3, 1, 2))
        features_by_backbone[name] = features.detach().permute(0, 2, 3, 1).numpy()
    np.savez(path, **features_by_backbone)


def compare_features(path: str) -> None:
    from deeplab.config import Config
    from deeplab.model.backbones import get_backbone
    from deeplab.model.context import ForwardContext, bind_variables
    from deeplab.tf_compat import tf
    from deeplab.training.initialization import complete_weights, read_weights

    for name, expected in np.load(path).items():
        backbone, config = (
            get_backbone(name),
            Config(backbone=name, output_stride=32, multi_grid=(1, 1, 1)),
        )
        architecture, weights = complete_weights(config, ["a", "b"], read_weights(config))
        with bind_variables(ForwardContext(weights)), tf.compat.v1.variable_scope(name):
            actual = backbone.build(tf.constant(IMAGES), architecture, backbone)[-1].tensor.numpy()
        print(name, "relative error", np.abs(actual - expected).max() / np.abs(expected).max())


if __name__ == "__main__":
    {"write": write_features, "compare": compare_features}[sys.argv[1]](sys.argv[2])

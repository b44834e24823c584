import numpy as np
import pytest
from scipy import ndimage

from deeplab.inference.network import create_inference_context
from deeplab.model import convolution
from deeplab.model.backbones import BACKBONES
from deeplab.model.context import ForwardContext, bind_variables
from deeplab.model.network import segment_images
from deeplab.model.weights import collect_variable_specs, fold_batch_norm, prune_zero_taps
from deeplab.schemas import Architecture
from deeplab.tf_compat import tf
from tests.model.support import create_random_weights
from tests.support import compute_relative_error, create_random_image


@pytest.mark.parametrize("onednn", [True, False])
@pytest.mark.parametrize(("size", "rate"), [(1, 1), (3, 1), (3, 2), (3, 6), (3, 8), (3, 18)])
def test_cpu_gradients_match_tensorflows(size, rate, onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr(convolution, "has_onednn", lambda: False)
    random = np.random.default_rng(rate)
    shapes = (2, 7, 11, 5), (size, size, 5, 4), (2, 7, 11, 4)
    inputs, kernel, upstream = (tf.constant(random.normal(size=s), tf.float32) for s in shapes)

    @tf.function(autograph=False)
    def compute_gradients(convolve):
        with tf.GradientTape() as tape:
            tape.watch([inputs, kernel])
            outputs = convolve(inputs, kernel, rate)
        return outputs, *tape.gradient(outputs, [inputs, kernel], upstream)

    references = compute_gradients(lambda x, k, r: tf.nn.atrous_conv2d(x, k, r, "SAME"))
    results = compute_gradients(convolution.convolve_with_cpu_gradients)
    for actual, expected in zip(results, references, strict=True):
        assert compute_relative_error(actual, expected.numpy()) < 1e-5


@pytest.mark.parametrize("name", ["convolve_by_kernel_rows", "convolve_as_volume"])
@pytest.mark.parametrize("rate", [3, 6])
@pytest.mark.parametrize("height", [1, 5, 6, 7, 12, 13, 20])
def test_convolutions_match_scipy(name, rate, height):
    if name == "convolve_as_volume" and not convolution.has_onednn():
        pytest.skip("dilated 3D convolutions need oneDNN")
    random = np.random.default_rng(height)
    image, kernel = (np.float32(random.normal(size=s)) for s in ((height, 9, 2), (3, 3, 2)))
    dilated = np.zeros((2 * rate + 1, 2 * rate + 1, 2))
    dilated[::rate, ::rate] = kernel
    expected = sum(
        ndimage.correlate(image[..., c], dilated[..., c], mode="constant") for c in (0, 1)
    )
    actual = getattr(convolution, name)(image[None], kernel[..., None], rate)
    assert compute_relative_error(actual[0, ..., 0], expected) < 1e-5


def check_folding(architecture):
    weights, specs = create_random_weights(architecture), collect_variable_specs(architecture)
    weights["DeepLab_v3/ASPP_layer/conv_3x3_1/weights"][0, 0] += 0.01  # the others get pruned
    images = tf.constant([create_random_image(0, 101, 116)] * 2)  # one would be slow with oneDNN
    masks, logits = segment_images(images, architecture, ForwardContext(weights))
    assert masks.shape == (2, 101, 116) and logits.shape == (2, 101, 116, 3)
    folded = prune_zero_taps(fold_batch_norm(weights, specs), specs)
    context = create_inference_context(folded, "float32", on_gpu=False)
    _, actual = segment_images(images[:1], architecture, context)
    assert compute_relative_error(actual, logits.numpy()[:1]) < 1e-4


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_contract(name):
    backbone = BACKBONES[name]
    settings = {"backbone": name, "head": "light", "decoder": True, "output_stride": 32}
    architecture = Architecture(num_classes=3, convention=backbone.convention, **settings)
    check_folding(architecture)
    specs = collect_variable_specs(architecture)
    roles = {key: spec.role for key, spec in specs.items() if key.startswith(f"{name}/")}
    assert {role.part for role in roles.values()} == {"backbone"}
    assert {role.stage for role in roles.values()} == {*range(len(backbone.stage_depths) + 1)}
    assert backbone.license and backbone.readers
    for stages, output_stride in [(n, s) for n in (3, 4) for s in backbone.list_output_strides(n)]:
        with tf.Graph().as_default(), bind_variables(ForwardContext(None, min_convolve_channels=0)):
            strided = architecture.model_copy(
                update={"stages": stages, "output_stride": output_stride}
            )
            feature_maps = backbone.build(tf.zeros((1, 65, 65, 3)), strided, backbone)
        assert (feature_maps[0].stride, feature_maps[-1].stride) == (4, output_stride)
        assert all(tensor.shape[1] == 64 // stride + 1 for tensor, stride in feature_maps)


@pytest.mark.parametrize(
    "settings",
    [{"backbone": "resnet_v1_18", "decoder": True, "output_stride": 8}, {"variant": "classic"}],
    ids=str,
)
def test_folding_preserves_the_logits_of_other_heads(settings):
    check_folding(Architecture(num_classes=3, convention="slim", **settings))

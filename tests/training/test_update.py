import numpy as np
import pytest
from scipy.special import log_softmax

from deeplab.config import Config, extract_config
from deeplab.model.context import Role, VariableSpec
from deeplab.tf_compat import tf
from deeplab.training.gradients import Objective
from deeplab.training.loss import compute_label_weights, compute_pixel_losses, sum_label_weights
from deeplab.training.optimizer import Optimizer, compute_learning_rate
from deeplab.training.plan import OptimizerConfig
from tests.support import compute_relative_error, create_random_image
from tests.training.support import LABELS, SETTINGS, StepHarness

LOGITS = np.random.default_rng(0).normal(size=(*LABELS.shape, 3)).astype(np.float32)


def create_optimizer_config(**overrides):
    return extract_config(Config(**SETTINGS | overrides), OptimizerConfig)


@pytest.mark.parametrize("class_weights", ["none", [1, 2, 0.5]])
def test_losses_match_numpy_and_label_255_has_no_gradient(class_weights):
    weights, logits = compute_label_weights(class_weights, [1, 1, 1]), tf.constant(LOGITS)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        cross_entropy, dice = compute_pixel_losses(logits, LABELS, weights)
        loss = cross_entropy + dice
    log_p, labels = log_softmax(LOGITS[LABELS != 255], 1), LABELS[LABELS != 255]
    expected = np.average(-log_p[np.arange(len(log_p)), labels], weights=weights[labels])
    assert float(cross_entropy / sum_label_weights(LABELS, weights)) == pytest.approx(
        expected, 1e-5
    )
    p = np.exp(log_p)
    coefficients = [
        (2 * p[labels == c, c].sum() + 1) / (p[:, c].sum() + (labels == c).sum() + 1)
        for c in range(3)
    ]
    assert float(dice) == pytest.approx(1 - np.mean(coefficients), 1e-5)
    gradient = tape.gradient(loss, logits).numpy()
    assert not gradient[LABELS == 255].any() and gradient[LABELS != 255].all()


def test_fully_ignored_batch_has_only_the_l2_term():
    harness = StepHarness(l2=0.01)
    initial = harness.copy_arrays()
    loss, gradients = harness.compute_first_gradients(np.full_like(LABELS, 255))
    kernels = {name: initial[name] for name in gradients if name.endswith("/weights")}
    expected = 0.005 * sum(np.square(kernel, dtype=float).sum() for kernel in kernels.values())
    assert loss == pytest.approx(expected, 1e-3)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(gradient, 0.01 * kernels.get(name, 0), atol=1e-9, rtol=1e-6)


def test_handles_select_their_own_data_and_evaluation_changes_nothing():
    harness = StepHarness()
    batches = create_random_image(1, 1, 1)[None], create_random_image(2, 37, 90)[None]
    inputs = [(images, harness.create_iterators(images, images[..., 0] % 3)) for images in batches]
    expected = harness.train()
    for images, iterators in inputs * 2:
        (batch,) = harness.step.evaluate(iterators)
        matrix = np.zeros((3, 3))
        np.add.at(matrix, (images[..., 0] % 3, batch.masks.numpy()), 1)
        assert np.array_equal(batch.images, images)
        assert np.array_equal(batch.confusion_matrices, [matrix])
    assert all((value == expected[name]).all() for name, value in harness.copy_arrays().items())
    assert harness.step.run.experimental_get_tracing_count() == 1


def test_accumulation_divides_by_the_valid_pixels_of_the_whole_batch(monkeypatch):
    # With fixed statistics and no Dice, the images are independent, so the two must be equal.
    monkeypatch.setattr(Objective, "uses_batch_statistics", lambda *_: False)
    labels = LABELS.copy()
    labels[:2, 4:] = 255
    expected_loss, expected = StepHarness(dice=0).compute_first_gradients(labels)
    loss, actual = StepHarness(dice=0, accumulate=2).compute_first_gradients(labels)
    assert loss == pytest.approx(expected_loss, 1e-5)
    assert max(compute_relative_error(actual[k], value) for k, value in expected.items()) < 1e-3


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_float16_overflow_changes_only_the_loss_scale(optimizer):
    harness = StepHarness(precision="float16", freeze="backbone", optimizer=optimizer)
    harness.branch.variables["loss_scale"].assign(256.0)
    expected = harness.train()
    assert expected["DeepLab_v3/logits/biases"].any()
    harness.branch.variables["loss_scale"].assign(2.0**40)
    expected["loss_scale"] = 2.0**39
    assert [k for k, value in harness.train().items() if (value != expected[k]).any()] == []


def test_float16_gradients_are_unscaled():
    harness, name = StepHarness(precision="float16", freeze="backbone"), "DeepLab_v3/logits/weights"
    harness.branch.variables["loss_scale"].assign(256.0)
    expected = StepHarness(freeze="backbone").compute_first_gradients()[1][name]
    assert compute_relative_error(harness.compute_first_gradients()[1][name], expected) < 0.1


@pytest.mark.parametrize(
    ("settings", "expected_scopes", "expected_leaves"),
    [
        ({"freeze": "backbone"}, set(), set()),
        (
            {"freeze": "stem", "batch_norm": "frozen"},
            {"block2", "block3", "block4"},
            {"weights", "gamma", "beta"},
        ),
    ],
)
def test_frozen_variables_do_not_change(settings, expected_scopes, expected_leaves):
    harness = StepHarness(**settings)
    initial, final = harness.copy_arrays(), harness.train()
    changed = [k for k in harness.branch.objective.specs if (final[k] != initial[k]).any()]
    backbone_names = [name.split("/") for name in changed if name.startswith("resnet")]
    assert {parts[1] for parts in backbone_names} == expected_scopes
    assert {parts[-1] for parts in backbone_names} == expected_leaves
    assert "DeepLab_v3/ASPP_layer/conv_1x1_0/BatchNorm/moving_mean" in changed


def test_adam_matches_keras():
    variables = {name: tf.Variable([0.0, 0.0]) for name in ("w/Adam", "w/Adam_1")}
    variables["w"], expected = tf.Variable([1.0, -2.0]), tf.Variable([1.0, -2.0])
    specs = {"w": VariableSpec((2,), "kernel", "", Role("backbone"))}
    config = create_optimizer_config(optimizer="adam", backbone_rate=0.5)
    optimizer, reference = (
        Optimizer(config, specs, variables),
        tf.keras.optimizers.Adam(0.1, epsilon=1e-8),
    )
    for step in (1.0, 2.0, 3.0):
        gradient = tf.constant([step, 2 - step**2])
        optimizer.apply_gradients({"w": gradient}, 0.2, tf.constant(step), True)
        reference.apply_gradients([(gradient, expected)])
    assert compute_relative_error(variables["w"].numpy(), expected.numpy()) < 1e-5


def test_learning_rate_warms_up_and_decays():
    config = create_optimizer_config(learning_rate=1, warmup=0.1)
    rates = compute_learning_rate(config, tf.constant([0.05, 0.5, 1], tf.float64))
    assert rates.numpy() == pytest.approx([0.5 * 0.95**0.9, 0.5**0.9, 0])


@pytest.mark.parametrize("backbone", ["convnext_tiny", "mobilenet_v3_large"])
def test_light_networks_train_in_bfloat16(backbone):
    settings = {"backbone": backbone, "stages": 3, "head": "light", "decoder": True}
    settings["aspp_rates"] = 1, 1, 1  # bfloat16 dilation needs a CPU that has the instructions
    expected, actual = (
        StepHarness(precision=precision, freeze="stem", **settings).compute_first_gradients()[0]
        for precision in ("float32", "bfloat16")
    )
    assert actual == pytest.approx(expected, rel=0.05)

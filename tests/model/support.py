import numpy as np

from deeplab.model.weights import collect_variable_specs, create_initial_value
from deeplab.tf_compat import tf
from deeplab.training.initialization import complete_weights, read_weights


def load_initial_weights(config, class_names, parent=None):
    return complete_weights(config, class_names, read_weights(config, parent), parent)


def create_random_weights(architecture):
    """No variable has its neutral value, so a misplaced one changes the output."""
    random = np.random.default_rng(0)
    return {
        name: create_initial_value(name, spec, 0)
        + np.float32(random.uniform(0, 0.2, spec.shape) if len(spec.shape) == 1 else 0)
        for name, spec in collect_variable_specs(architecture).items()
    }


def save_slim_checkpoint(path, weights, version=2):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        feeds = {tf.compat.v1.placeholder(tf.float32, v.shape): v for v in weights.values()}
        variables = {name: tf.Variable(value) for name, value in zip(weights, feeds, strict=True)}
        session.run(tf.compat.v1.global_variables_initializer(), feeds)
        saver = tf.compat.v1.train.Saver(variables, write_version=version)
        saver.save(session, str(path), write_meta_graph=False)
    return path

"""Runs the network on devices: input pipelines, string handles, and the step with its tf.cond."""

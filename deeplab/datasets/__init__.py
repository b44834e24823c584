"""Converts source files to validated TFRecords. Nothing here imports TensorFlow."""

"""The run directory: settings, metadata, checkpoints and logs."""

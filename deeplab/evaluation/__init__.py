"""Metrics from one confusion matrix, and the report."""

"""The plan, the training branch of the step, and the loop."""

"""The network, as functions of a dict of weights under slim's variable names."""

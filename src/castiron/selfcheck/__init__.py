"""A program for each workaround in `compat/` that fails without it. They decide whether a new PyTorch can be used."""

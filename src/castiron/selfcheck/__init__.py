"""A reproducer for each workaround in `compat/`. They decide whether an untested release of PyTorch can be used."""

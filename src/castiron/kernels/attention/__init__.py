"""Flash attention: one tile program for all targets, with an online softmax over blocks of keys."""

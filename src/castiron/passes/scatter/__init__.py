"""Scatters of whole rows on a GPU, as reductions over sorted segments where that beats atomics."""

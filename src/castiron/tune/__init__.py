"""The autotuner: chooses among the candidates of each site by a choices file, by timing, or by default."""

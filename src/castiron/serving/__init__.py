"""Serving: piecewise CUDA graphs, and the MXFP4 experts of gpt-oss."""

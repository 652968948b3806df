"""Matmul (GEMM), and convolution as an implicit GEMM."""

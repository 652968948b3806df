"""NVIDIA GPUs: Kernel -> Triton -> cubin. Nothing here needs a GPU or a driver."""

"""The three intermediate forms (Graph, Kernel, Program) and what they are made of. Nothing here imports torch."""

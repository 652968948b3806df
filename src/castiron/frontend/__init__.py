"""Lowers a functional ATen graph to a Graph. Start at `lower`; `registry` explains how to add an operator."""

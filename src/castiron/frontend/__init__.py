"""From a functional ATen graph to a Graph. `lower` is the way in, and `registry` says how to add an operator."""

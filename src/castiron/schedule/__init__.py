"""Graph -> groups: what is kept in memory, and what is computed together."""

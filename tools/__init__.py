"""Tools that check the compiler. Run them from the root of the checkout, as in `python -m tools.fuzz`."""

"""Stable merge sorts."""

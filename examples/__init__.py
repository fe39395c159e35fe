"""Recipes that use memguard."""

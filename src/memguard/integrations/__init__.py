"""Thin adapters between the guard and training frameworks. Nothing else in memguard imports one."""

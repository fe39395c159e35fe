"""Five ways in which real runs have gone wrong, each staged under the guard."""

"""Why memory ran out or will, and keeping account of a run: errors, rules, trends, notices and other logs."""

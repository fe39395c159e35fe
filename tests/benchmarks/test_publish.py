import pytest

from benchmarks.publish import PAGE, all_tables, filled, publish
from benchmarks.store import PUBLISHED, Store


def test_the_pages_tables_are_what_the_raw_results_give():
    page, tables = PAGE.read_text(encoding="utf-8"), all_tables(PUBLISHED)
    assert {"peers", "hostile"} <= tables.keys()
    assert filled(page, tables) == page


def test_new_results_are_added_once_and_replace_their_table_alone(tmp_path):
    for name in ("new", "published"):
        (tmp_path / name).mkdir()
    new, published, page = Store(tmp_path / "new"), Store(tmp_path / "published"), tmp_path / "page.md"
    page.write_text("<!-- overhead -->\n| old |\n\nText.\n\n<!-- one in ten -->\n\n| other |\n")
    about = {"interface": "plain", "model": "small", "null": False}
    step = about | {"variant": "fixed", "median_ms": 0.4, "standard_error_ms": 0.02, "calls": 90, "files": 12}
    new.add("overhead", step)
    new.add("overhead", step | {"null": True, "median_ms": 0})
    new.add("start_up", about | {"guarded_seconds": 3, "unguarded_seconds": 2})
    for arm, seconds in (("memguard", 2), ("checkpointing", 3)):
        new.add("one_in_ten", {"model": "whisper", "run": "a", "arm": arm, "round_seconds": seconds})
    for _ in range(2):
        publish(tmp_path / "new", published, page)
    assert published.read("overhead") == new.read("overhead")
    assert [line for line in page.read_text().splitlines() if "---" not in line] == [
        "<!-- overhead -->",
        "| interface | ms, small, fixed | calls in files | start-up, s |",
        "| plain | 0.40 ± 0.02 | 90 in 12 | 3.0 / 2.0 |",
        "",
        "Text.",
        "",
        "<!-- one in ten -->",
        "| model | memguard | checkpointing | save_on_cpu |",
        "| whisper | 2.00 s | 3.00 s, **1.50** |  |",
        "",
        "| other |",
    ]


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no results"):
        publish(tmp_path, Store(tmp_path), tmp_path / "page.md")

"""The docs list the families that the loader has."""

from family_list import PAGE, updated_page


def test_the_list_is_current():
    assert PAGE.read_text(encoding="utf-8") == updated_page(), "run: python platform_tests/models/family_list.py"

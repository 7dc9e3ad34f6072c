from tests.cli.flag_tables import PAGE, with_current_tables


def test_the_page_lists_the_flags_of_the_code(monkeypatch):
    monkeypatch.delenv("STOKER_ISA", raising=False)
    page = PAGE.read_text()
    assert page == with_current_tables(page), "run `python -m tests.cli.flag_tables`"

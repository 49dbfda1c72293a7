import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from envloom.shared.text import clip, one_line, printable

ANY_TEXT = st.text(st.characters(exclude_categories=()) | st.sampled_from("\x1b\r\n\x9b\udc80"))


@given(ANY_TEXT)
def test_printable_text_has_no_control_character_or_surrogate(text):
    safe = printable(text)
    assert {x for x in safe if unicodedata.category(x) in ("Cc", "Cs")} <= {"\n", "\t"}
    assert printable(safe) == safe


def test_controls_are_shown_as_escapes_and_ordinary_text_is_left_alone():
    assert printable("\x1b[2J\r\u202e") == r"\x1b[2J\r\u202e"
    assert printable("naïve 語 [bold]\n\tC:\\x") == "naïve 語 [bold]\n\tC:\\x"


@given(ANY_TEXT)
def test_one_line_has_no_break(text):
    assert len(one_line(text).splitlines()) <= 1


def test_a_long_text_keeps_both_ends_and_says_how_much_is_cut():
    assert clip("start" + "x" * 2000 + "final", 10) == "start [2,000 characters cut] final"
    assert clip("0123456789", 10) == "0123456789"
    assert len(one_line("word\n" * 100_000)) < 250

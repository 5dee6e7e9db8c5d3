from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_core.api import Notation, Prompt
from deepinfer_core.text import Markup, ReplyParser, StopStrings

thorough = settings(max_examples=300)


def run(tokenizer, ids, *, stop=("never written",), context=(), min_tokens=0):
    """Return each token's text, and how many tokens it took to stop, if it did."""
    parser = ReplyParser(Markup(tokenizer, Notation()), Prompt(context))
    stops, pieces = StopStrings(stop), []
    for i, token_id in enumerate(ids):
        pieces.append(stops.feed(parser.feed([token_id]).text, may_stop=i >= min_tokens))
        if stops.found:
            return pieces, i + 1
    return [*pieces, stops.feed(parser.feed([], "length").text, last=True)], None


def test_the_start_of_a_stop_string_is_withheld_until_it_is_settled(byte_tokenizer):
    ids = byte_tokenizer.encode("go END!")
    assert run(byte_tokenizer, ids, stop=["END!"]) == (["go", " ", "", ""], 4)
    assert run(byte_tokenizer, ids[:3], stop=["END!"]) == (["go", " ", "", "END"], None)


def test_a_stop_character_is_found_across_byte_tokens(byte_tokenizer):
    assert run(byte_tokenizer, byte_tokenizer.encode("a終b"), stop=["終"]) == (["a", "", "", ""], 4)


def test_text_after_a_stop_adds_nothing():
    stops = StopStrings(["d", ";"])
    assert ([stops.feed(text) for text in ("a", ";cd", "e")], stops.found) == (["a", "", ""], ";")


def test_characters_arrive_whole(byte_tokenizer, piece_tokenizer):
    for tokenizer in (byte_tokenizer, piece_tokenizer):
        ids = tokenizer.encode("눈🦊é")[-9:]
        assert run(tokenizer, ids)[0] == ["", "", "눈", "", "", "", "🦊", "", "é", ""]


def test_a_first_words_space_is_kept_only_after_a_prompt_with_text(piece_tokenizer):
    start, *words = piece_tokenizer.encode("ab ab")
    assert run(piece_tokenizer, words, context=[start])[0] == ["ab", " ab", ""]
    assert run(piece_tokenizer, words, context=[start, *words])[0] == [" ab", " ab", ""]


@thorough
@given(st.lists(st.integers(0, 280), max_size=30))
def test_any_tokens_give_the_librarys_full_decode(byte_tokenizer, ids):
    whole = ReplyParser(Markup(byte_tokenizer, Notation()), Prompt([])).feed(ids, "length").text
    expected = byte_tokenizer.backend.decode(ids, skip_special_tokens=True)
    assert "".join(run(byte_tokenizer, ids)[0]) == whole == expected


@thorough
@given(st.text("ab 終\n"))
def test_sentencepiece_gives_the_librarys_full_decode(piece_tokenizer, text):
    ids = piece_tokenizer.encode(text)
    assert "".join(run(piece_tokenizer, ids)[0]) == piece_tokenizer.backend.decode(ids)


@thorough
@given(
    st.text("ab終", max_size=20),
    st.lists(st.text("ab終", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(0, 8),
)
def test_stopping_equals_a_search_of_the_whole_text(byte_tokenizer, text, stop, least):
    ids = byte_tokenizer.encode(text)

    def whole_characters(count):
        return b"".join(map(byte_tokenizer.token_bytes, ids[:count])).decode(errors="ignore")

    expected = text, None
    for count in range(least + 1, len(ids) + 1):
        old, new = whole_characters(count - 1), whole_characters(count)
        starts = [
            start
            for start in range(len(new))
            for string in stop
            if new.startswith(string, start) and start + len(string) > len(old)
        ]
        if starts:
            expected = new[: starts[0]], count
            break
    pieces, count = run(byte_tokenizer, ids, stop=stop, min_tokens=least)
    assert ("".join(pieces), count) == expected

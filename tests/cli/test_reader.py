import io
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_batch import reader
from deepinfer_batch.rows import read_rows
from deepinfer_core.api import StartupError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
quick = settings(max_examples=150)

awkward_text = st.text(st.sampled_from('a"\\[]{},\n\r\t \u2028\x85\ufeff終🦊'), max_size=8)
values = st.recursive(
    st.none() | st.integers() | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=5,
)
rows = st.lists(
    st.fixed_dictionaries({"prompt": awkward_text, "x": values}), min_size=1, max_size=4
)


def read(data, name="in.jsonl"):
    data = data.encode() if isinstance(data, str) else data
    return list(reader.InputFile(name, io.BytesIO(data)))


def lay_out(rows, layout):
    """Return the text of a file, and the line on which each row begins."""
    indent = 2 if "indented" in layout else None
    text, between, end = {
        "lines": ("", "\n", "\n"),
        "spaced lines": ("\n \n", "\n\n", ""),
        "indented objects": ("", "\n", "\n"),
        "array": ("[", ", ", "]"),
        "array of lines": ("[", ",\n", ",]\n\n"),
        "indented array": ("\n[\n", ",\n", "\n]\n"),
    }[layout]
    lines = []
    for index, row in enumerate(rows):
        text += between if index else ""
        lines.append(text.count("\n") + 1)
        text += json.dumps(row, ensure_ascii=False, indent=indent)
    return text + end, lines


@quick
@given(
    rows,
    st.sampled_from(
        ["lines", "spaced lines", "indented objects", "array", "array of lines", "indented array"]
    ),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(8, 40),
)
def test_every_way_to_save_rows_reads_back_the_same(rows, layout, encoding, newline, chunk):
    text, lines = lay_out(rows, layout)
    with mock.patch.object(reader, "CHUNK_CHARACTERS", chunk):
        records = read(text.replace("\n", newline).encode(encoding))
    assert records == [(line, row, None) for line, row in zip(lines, rows, strict=True)]


@quick
@given(rows, st.data())
def test_a_damaged_line_spoils_only_itself(rows, data):
    lines = [json.dumps(row) for row in rows]
    index = data.draw(st.integers(0, len(rows) - 1))
    lines[index] = lines[index][: data.draw(st.integers(1, len(lines[index]) - 1))]
    records = read("\n".join(lines))
    assert records.pop(index).problem.startswith("not valid JSON")
    assert [record.value for record in records] == rows[:index] + rows[index + 1 :]


@quick
@given(rows, st.data())
def test_an_array_that_is_cut_short_is_never_taken_for_whole(rows, data):
    text = json.dumps(rows, indent=1)
    with pytest.raises(StartupError, match="cut short"):
        read(text[: data.draw(st.integers(1, len(text) - 1))])


@quick
@given(st.binary(max_size=40) | awkward_text.map(str.encode), st.sampled_from(["a.txt", "a.json"]))
def test_any_bytes_give_rows_or_a_clear_refusal(data, name):
    try:
        labels = [row.label for row in read_rows(read(data, name))]
    except StartupError as error:
        assert str(error).startswith(name)
    else:
        assert len({label.custom_id for label in labels}) == len(labels)


def test_an_array_is_streamed():
    file = io.BytesIO(json.dumps([{"prompt": "x" * 1000}] * 2000).encode())
    records = iter(reader.InputFile("in.json", file))
    assert next(records).value == {"prompt": "x" * 1000}
    assert file.tell() < len(file.getvalue()) / 10


def test_an_array_may_hold_plain_prompts_and_a_bad_row():
    good, bad, text = read('[{"prompt": "a"},\n{"prompt": b},\n"c"]')
    assert (good.value, text.value) == ({"prompt": "a"}, {"prompt": "c"})
    assert (bad.line, bad.problem) == (2, "not valid JSON: Expecting value at character 12")


def test_json_lines_may_begin_with_a_list():
    assert [record.value for record in read('[]\n{"prompt": "a"}')] == [[], {"prompt": "a"}]


def test_files_joined_with_their_byte_order_marks():
    records = read('\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}\n')
    assert [record.value["prompt"] for record in records] == ["a", "b"]


def test_a_text_file_has_one_prompt_a_line_exactly_as_written():
    records = read('\ufeff[INST] a \r\n\r\n  {"b": 1}\u2028c'.encode(), "in.TXT")
    assert records == [
        (1, {"prompt": "[INST] a "}, None),
        (3, {"prompt": '  {"b": 1}\u2028c'}, None),
    ]


@pytest.mark.parametrize("length", [1, reader.CHUNK_CHARACTERS])
@pytest.mark.parametrize(
    "layout", ["{0}\n{0}\n", "[{0}, {0}]", "[{0},\n{0}]", "[\n{0},{0}]", "{1}\n{1}"]
)
def test_json_saved_as_txt_is_still_json(layout, length):
    row = {"n": 1, "prompt": "a" * length}
    records = read(layout.format(json.dumps(row), json.dumps(row, indent=2)), "in.json.txt")
    assert [record.value for record in records] == [row, row]


def test_a_table_is_refused_with_a_way_out():
    with pytest.raises(StartupError, match="is a table; export its rows as JSON lines"):
        read("custom_id,prompt\na,b\n", "in.csv")


@pytest.mark.parametrize("bad", [b'"caf\xe9"', rb'"\ud800"'])
def test_text_that_is_not_unicode_fails_its_row(bad):
    first, second = read_rows(read(b'{"custom_id": "a", "prompt": %s}\n{"prompt": "b"}' % bad))
    assert (first.label.custom_id, second.problem) == ("a", None)
    assert "save the file as UTF-8" in first.problem


@pytest.mark.parametrize(("depth", "accepted"), [(128, True), (129, False), (100_000, False)])
def test_the_limit_on_nesting(depth, accepted):
    deep, after = read('{"a": [], "b": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n{}")
    assert deep.problem == (None if accepted else "the row is nested more than 128 levels deep")
    assert after == (2, {}, None)


def test_the_limit_on_length(monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROW_CHARACTERS", 20)
    lines = [json.dumps({"prompt": "x" * length}) for length in (6, 7, 200_000, 1)]
    problems = [record.problem for record in read("\n".join(lines))]
    assert problems == [None, *["the row is longer than 20 characters"] * 2, None]
    with pytest.raises(StartupError, match="line 2: no row ends within 20 characters"):
        read(f"[{lines[0]},\n{lines[2]}]")


def test_a_compressed_file_is_refused_with_a_way_out():
    with pytest.raises(StartupError, match="compressed; unpack it"):
        read(b"\x1f\x8b\x08\x00")


def test_a_fingerprint_follows_the_content_and_never_changes_between_releases():
    text = '{"prompt": "é", "n": 1}\n{ "n":1,"prompt":"\\u00e9" }\n{"prompt": "e", "n": 1}'
    one, same, other = (row.label.fingerprint.hex() for row in read_rows(read(text)))
    assert one == same != other
    assert one == "5f6c77d927ef10da"

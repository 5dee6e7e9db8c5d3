import json
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from deepinfer_batch.columns import Columns
from deepinfer_batch.compression import CODECS
from deepinfer_batch.inputs import text as reader
from deepinfer_batch.inputs.source import ReadOptions, open_source
from deepinfer_batch.rows import read_rows
from deepinfer_core.api import StartupError

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
quick = settings(max_examples=100, suppress_health_check=list(HealthCheck))

awkward_text = st.text(st.sampled_from('a"\\[]{},\n\r\t \u2028\x85\ufeff終🦊'), max_size=8)
values = st.recursive(
    st.none() | st.integers() | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=5,
)
rows = st.lists(
    st.fixed_dictionaries({"prompt": awkward_text, "x": values}), min_size=1, max_size=4
)


def read(data, name="in.jsonl", **options):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    with open_source([Path(name)], Path("-"), ReadOptions(Columns(None), **options)) as source:
        return [record for _, record in source.requests()]


def labelled(records):
    return read_rows(("line", record) for record in records)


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
        labels = [row.label for row in labelled(read(data, name))]
    except StartupError as error:
        assert str(error).startswith(name)
    else:
        assert len({label.custom_id for label in labels}) == len(labels)


def test_an_array_is_streamed():
    Path("in.json").write_text(json.dumps([{"prompt": "x" * 1000}] * 4000))
    tracemalloc.start()
    with open_source([Path("in.json")], Path("-"), ReadOptions(Columns(None))) as source:
        count = sum(1 for _ in source.requests())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4000 and peak < 1_000_000


def test_an_array_may_hold_plain_prompts():
    records = read('[{"prompt": "a"},\n"c"]')
    assert records == [(1, {"prompt": "a"}, None), (2, {"prompt": "c"}, None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"prompt": "a"},\n{\n"prompt": b},\n"c"]', "line 3: not valid JSON"),
        ('["a",\n"b"\n"c"]', "line 3: a comma or `]` is missing"),
        ('["a",\n"b"]\n"c"', "line 3: there is more after the array's end"),
        ("[\n" + "[" * 100_000, "line 2: the row is nested more than 128"),
    ],
    ids=range(4),
)
def test_a_broken_array_is_refused_at_its_line(text, cause):
    with pytest.raises(StartupError, match=re.escape(cause)):
        read(text)


@pytest.mark.parametrize("chunk", range(1, 9))
def test_a_number_is_not_cut_at_the_edge_of_what_has_been_read(chunk, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_CHARACTERS", chunk)
    assert [record.value for record in read("[\n1.5e+10,1234567]")] == [1.5e10, 1234567]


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


@pytest.mark.parametrize("text", ['["a", "b"]', '["a",\n "b"]\n', '[{"prompt": "a"}, "b"]'])
def test_an_array_of_prompts_saved_as_txt_is_not_one_prompt(text):
    assert [record.value["prompt"] for record in read(text, "in.txt")] == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    ['id\tPrompt\r\n1\t"a\nb"\r\n2\tc, d\r\n', 'prompt\r\n"a\nb"\r\nc, d\r\n'],
)
def test_excels_unicode_text_is_a_table(text):
    records = read(text.encode("utf-16"), "in.txt")
    assert [record.value for record in records] == [{"prompt": "a\nb"}, {"prompt": "c, d"}]


@pytest.mark.parametrize("text", ["id\tquestion\n1\tWhy?\n", "id,prompt\n1,Why?\n"])
def test_a_txt_that_may_be_a_table_is_ambiguous(text):
    with pytest.raises(StartupError, match="is ambiguous"):
        read(text, "in.txt")
    records = read(text, "in.txt", format="text")
    assert [record.value["prompt"] for record in records] == text.splitlines()


def test_prompts_with_commas_tabs_and_the_word_prompt_are_not_a_table():
    lines = ["One, two", "prompt", "a\tb", "Three, four"]
    assert [record.value["prompt"] for record in read("\n".join(lines), "in.txt")] == lines


@pytest.mark.parametrize("bad", [b'"caf\xe9"', rb'"\ud800"'])
def test_text_that_is_not_unicode_fails_its_row(bad):
    first, second = labelled(read(b'{"custom_id": "a", "prompt": %s}\n{"prompt": "b"}' % bad))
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
    with pytest.raises(StartupError, match="line 2: no valid row ends within 20 characters"):
        read(f"[{lines[0]},\n{lines[2]}]")


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("name", ["in.jsonl{}", "IN.TXT{}", "no suffix"])
def test_a_compressed_file_is_read_and_a_cut_one_is_refused(suffix, name):
    with CODECS[suffix].open(Path("packed"), "wb") as file:
        file.write('{"prompt": "é"}\n'.encode("utf-16"))
    data, name = Path("packed").read_bytes(), name.format(suffix)
    assert read(data, name) == [(1, {"prompt": "é"}, None)]
    with pytest.raises(StartupError, match=f"{name}: cannot be read"):
        read(data[:-5], name)


@pytest.mark.parametrize(
    ("start", "name", "cause"),
    [
        (b"\xd0\xcf\x11\xe0", "in.xls", "an old or encrypted Excel file"),
        (b"\x80\x04\x95", "in.pkl", "a pickle"),
        (b"PK\x03\x04", "in.zip", "an archive"),
        (b"PK\x03\x04", "in.xlsx", "not a zip file"),
        (b"PAR1\x15", "in.parquet", "Parquet"),
        (b"version https://git-lfs.github.com/spec/v1", "in.parquet", "a Git LFS pointer"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(start, name, cause):
    with pytest.raises(StartupError, match=f"{name}.*{cause}"):
        read(start + bytes(40), name)


def test_a_fingerprint_follows_the_content_and_never_changes_between_releases():
    text = '{"prompt": "é", "n": 1}\n{ "n":1,"prompt":"\\u00e9" }\n{"prompt": "e", "n": 1}'
    one, same, other = (row.label.fingerprint.hex() for row in labelled(read(text)))
    assert one == same != other
    assert one == "5f6c77d927ef10da"

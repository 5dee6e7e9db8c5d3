"""The README and the manual: their examples run, their settings are valid, and their links hold.

A model's name is first looked for as a folder. So the examples run as they are written, in a
directory where each name is a tiny checkpoint. So do those of version 0.1.0, where they differ.
"""

import functools
import json
import re
import shlex
import tomllib
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from deepinfer_core.api import SamplingParams, Settings
from deepinfer_core.api.openai import RequestParser
from deepinfer_core.cli import app, main
from deepinfer_core.config import load_settings
from deepinfer_core.registry import Registry
from deepinfer_v41.settings import DEFAULT_MODEL
from tests import doc_plot, doc_tables
from tests.support import SMOLLM2
from tests.support.checkpoints import CHAT_TEMPLATE

ROOT = Path(__file__).parent.parent
V41 = ROOT / "tests" / "data" / "deepseek_v41"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = sorted(ROOT.glob("tests/data/release_0_1/examples/*.md"))
# Released examples that hold this text do not work today, and the changelog says what does.
WITHDRAWN = "python benchmarks/"

# An example that holds one of these texts is not run. Python is still compiled, and a command
# still goes through its parser.
NOT_RUN = {
    "data_parallel_size=4": "eight ranks are too heavy; tests/parallel runs two to four",
    "--data-parallel-size": "the same",
    "policy.state_dict()": "transformers cannot load the stand-in; tests/engine does the same",
    "import ray": "it asks for eight GPUs; tests/parallel/test_ray_data.py runs it on the CPU",
    "directory.path=/mnt/ssd": "that path is not the test's; tests/kvstore runs such a store",
    "deepinfer serve": "it takes a fixed port and does not end; tests/serve starts it",
    "deepinfer route": "the same",
    "deepinfer bench": "its sizes are for a GPU; tests/bench runs each command with small ones",
    "deepinfer plugins --check": "tests/test_self_check.py runs it",
    "--tasks gsm8k": "it downloads data sets; tests/eval runs that task on local files",
    "openai-community/gpt2": "it downloads the model; tests/transformers_models runs that one",
    "deepinfer verify": "it starts five engines; tests/cli/test_verify.py runs it",
    "[build-system]": "it is no settings file; tests/test_tutorials.py installs it",
    "[plugins.example]": "it needs that plugin; tests/test_tutorials.py runs with it",
}
# These act on the shell or on the machine. Only the files that they name are looked for.
OTHER_PROGRAMS = {"export", "source", "python", "pytest"}


class Example(NamedTuple):
    page: Path
    text: str

    @property
    def runs(self):
        return not any(text in self.text for text in NOT_RUN)


@functools.cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in [block, *(block.children or ())]]


def blocks(language, pages=PAGES):
    return [
        Example(page, token.content)
        for page in pages
        for token in tokens(page)
        if token.type == "fence" and token.info == language
    ]


def commands(pages):
    return [
        Example(page, line.removesuffix(" &"))
        for page, text in blocks("sh", pages)
        for line in text.replace("\\\n", " ").splitlines()
        if not line.startswith("#")
    ]


def programs(pages):
    """A page's Python is one program, since later blocks use the names of earlier ones."""
    texts = {page: "".join(text for _, text in blocks("python", [page])) for page in pages}
    return [Example(page, text) for page, text in texts.items() if text]


def each(find):
    """Run a test on what `find` finds in today's pages, and on what only released ones have."""
    present = find(PAGES)
    shown = {text for _, text in present}
    examples = present + [
        old for old in find(RELEASED) if old.text not in shown and WITHDRAWN not in old.text
    ]
    ids = [
        f"{'0.1.0 ' * (page in RELEASED)}{page.name}: {text.splitlines()[0][:40]}"
        for page, text in examples
    ]
    return pytest.mark.parametrize("example", examples, ids=ids)


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch, tiny_llama, tiny_moe):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEEPINFER_ACCELERATOR", "cpu")
    # Random weights seldom end an output.
    monkeypatch.setenv("DEEPINFER_MAX_MODEL_LEN", "160")
    monkeypatch.setattr(
        "deepinfer_core.loader.hub.fetch_small_files",
        lambda name: pytest.fail(f"no tiny checkpoint stands in for {name}"),
    )
    for name in (SMOLLM2, "MODEL", "my-finetune"):
        link(name, tiny_llama)
    link("Qwen/Qwen3-4B", tiny_moe)
    link(DEFAULT_MODEL, V41 / "tiny")
    link("chart.png", V41 / "image.png")
    link("examples", ROOT / "examples")


def link(name, target):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(target)


@pytest.fixture
def parse(monkeypatch):
    """Return a function that checks a command's flags and settings, and runs nothing."""
    with_flags = app.with_flags

    def idle(command, schema):
        @functools.wraps(command)
        def check(**arguments):
            for value in arguments.values():
                if isinstance(value, Settings):
                    Registry(value.plugins)

        return with_flags(check, schema)

    def parse(arguments):
        with monkeypatch.context() as patch:
            patch.setattr(app, "with_flags", idle)
            return main([argument.strip("[]") for argument in arguments])

    return parse


@each(programs)
def test_a_pages_python_runs_from_top_to_bottom(example, scripted):
    # Random weights could use up max_tokens inside a JSON string. This model closes what it can.
    terse = scripted(logits={ord(mark): 10 * rank for rank, mark in enumerate('7{:,}"')})
    (terse / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    link("HuggingFaceTB/SmolLM2-360M-Instruct", terse)

    names = {"__name__": "example"}
    for block in blocks("python", [example.page]):
        code = compile(block.text, block.page.name, "exec")
        if block.runs:
            exec(code, names)
            # An engine refuses a request without raising, and an example may not look.
            assert not getattr(names.get("result"), "error", None)


@each(lambda pages: [block for block in blocks("python", pages) if '"describe"' in block.text])
def test_the_command_of_a_plugin_gets_the_settings_flags(example, install_plugin, capsys):
    install_plugin("describing", "describing", example.text)
    assert main(["describe", "--max-num-seqs", "3"]) == 0
    assert "'max_num_seqs': 3" in capsys.readouterr().out


@each(functools.partial(blocks, "toml"))
def test_settings_are_valid(example):
    assert tomllib.loads(example.text)
    if example.runs:
        Path("deepinfer.toml").write_text(example.text)
        Registry(load_settings(None, {}).plugins)  # It checks each table, and opens no store.


@each(lambda pages: blocks("json", [page for page in pages if page.name == "batch.md"])[:1])
def test_the_batch_rows_are_answered(example):
    Path("in.jsonl").write_text(example.text)
    assert main(["batch", "--model", SMOLLM2, "-i", "in.jsonl", "-o", "out.jsonl"]) == 0
    assert len(Path("out.jsonl").read_text().splitlines()) == len(example.text.splitlines())


@each(commands)
def test_a_command_works(example, parse):
    words = shlex.split(example.text, comments=True)
    while re.match(r"[A-Z_]+=", words[0]):
        del words[0]
    if words[0] == "torchrun":
        words = ["deepinfer", *words[words.index("deepinfer_core") + 1 :]]
    program, *arguments = words
    match Path(program).name:
        case "deepinfer":
            assert (main if example.runs else parse)(arguments) == 0
        case "pip":
            source, extras = re.match(r"([^[]*)\[?([\w,]*)", arguments[-1]).groups()
            folder = source if source.startswith(".") else "."  # Or else a URL, or a wheel.
            project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
            assert all(e in project["optional-dependencies"] for e in extras.split(",") if e)
            assert not source.endswith(".whl") or f"-{project['version']}-" in source
        case "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        case "curl":
            url, _, body = arguments
            RequestParser(SamplingParams()).parse(urlsplit(url).path, json.loads(body))
        case other:
            assert other in OTHER_PROGRAMS
            assert not missing_files(example.text)


def missing_files(text):
    paths = re.findall(r"(?<![\w/])(?:tests|plugins|examples|deepinfer_\w+)/[\w/.]+", text)
    return [path for path in paths if not (ROOT / path).exists()]


@each_page
def test_the_commands_and_files_in_the_text_exist(page, parse):
    for before, token in pairwise(tokens(page)):
        if token.type != "code_inline" or before.type == "link_open":
            continue
        span = token.content
        assert not missing_files(span)
        if span.startswith("deepinfer "):
            # A sentence may leave out a command's required flags.
            assert parse([*shlex.split(span)[1:], "--help"]) == 0, span


def test_a_wrong_command_is_noticed(parse):
    for wrong in ("serve --prot 1", "bench sweep", "plugins --set plugins.spec.metod=ngram"):
        assert parse(wrong.split()) == 2
    assert parse(["plugins", "--chek", "--help"]) == 2


def links(page):
    found = (urlsplit(token.attrs["href"]) for token in tokens(page) if token.type == "link_open")
    return [
        ((page.parent / url.path).resolve() if url.path else page, url.fragment)
        for url in found
        if not url.scheme
    ]


def anchors(page):
    """As GitHub makes them."""
    pairs = pairwise(tokens(page))
    titles = (title.content for before, title in pairs if before.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@pytest.mark.parametrize("page", doc_tables.TABLES)
def test_a_generated_table_is_current(page):
    written = (doc_tables.DOCS / page).read_text("utf-8")
    assert written == doc_tables.current(page), "run python -m tests.doc_tables"


def test_the_plot_shows_the_published_times():
    jobs = doc_plot.jobs()
    assert len(jobs) == 8
    timed = [figures for shapes in jobs.values() for figures in shapes if figures]
    assert timed and all(ratio == round(theirs / ours, 2) for ours, theirs, ratio in timed)
    with Image.open(doc_plot.PLOT) as plot:
        assert plot.info["Description"] == repr(jobs), "run python -m tests.doc_plot"


def test_no_example_escapes():
    fences = [token for page in PAGES for token in tokens(page) if token.type == "fence"]
    assert {fence.info for fence in fences} <= {"python", "sh", "toml", "json", "text", ""}
    fences += [token for page in RELEASED for token in tokens(page) if token.type == "fence"]
    assert not [text for text in NOT_RUN if not any(text in fence.content for fence in fences)]

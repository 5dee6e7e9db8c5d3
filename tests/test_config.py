import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_core.api import Settings, SettingsError
from deepinfer_core.cli import main
from deepinfer_core.config import assignment, load_settings, merge
from deepinfer_core.registry import with_declared
from deepinfer_v41.settings import V41Settings

pytestmark = pytest.mark.usefixtures("bare_environment")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "deepinfer.toml"


def refusal(config=None, **overrides):
    with pytest.raises(SettingsError) as caught:
        load_settings(config, overrides)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_nothing_given_is_the_defaults():
    loaded = load_settings(None, {"model": None})
    assert loaded == V41Settings()
    assert not loaded.model_fields_set


def test_argument_beats_variable_beats_file(file, monkeypatch):
    file.write_text("max_num_seqs = 1\nmax_model_len = 10\nkv_cache_tokens = 100")
    monkeypatch.setenv("DEEPINFER_MAX_NUM_SEQS", "2")
    monkeypatch.setenv("DEEPINFER_MAX_MODEL_LEN", "20")
    monkeypatch.setenv("DEEPINFER_KV_CACHE_TOKENS", "")
    loaded = load_settings(None, {"max_num_seqs": 3})
    assert (loaded.max_num_seqs, loaded.max_model_len, loaded.kv_cache_tokens) == (3, 20, 100)


def test_a_named_file_replaces_the_default_one(file, tmp_path):
    file.write_text("max_num_seqs = 1")
    (tmp_path / "other.toml").write_text("max_model_len = 7")
    loaded = load_settings("other.toml", {})
    assert (loaded.max_num_seqs, loaded.max_model_len) == (None, 7)


def test_tables_merge_at_every_depth(file, monkeypatch):
    file.write_text('[plugins.a]\nx = 1\ny = 1\nz = 1\n[backends]\ngemm = "g"')
    monkeypatch.setenv("DEEPINFER_PLUGINS__A__Y", "two")
    monkeypatch.setenv("DEEPINFER_PLUGINS__ENABLED", "a, b")
    overrides = {
        "plugins": {"a": {"z": 3}},
        "backends": Settings(backends={"sampler": "s"}).backends,
    }
    loaded = load_settings(None, overrides)
    assert loaded.plugins.tables == {"a": {"x": 1, "y": "two", "z": 3}}
    assert loaded.plugins.enabled == ("a", "b")
    assert (loaded.backends.gemm, loaded.backends.sampler) == ("g", "s")


def test_the_model_folder_variable(file, tmp_path, monkeypatch):
    file.write_text('model = "from/file"')
    monkeypatch.setenv("DEEPINFER_HF_MODEL_DIR", str(tmp_path))
    assert load_settings(None, {}).model == str(tmp_path)
    monkeypatch.setenv("DEEPINFER_HF_MODEL_DIR", "no/folder")
    assert refusal() == "DEEPINFER_HF_MODEL_DIR: 'no/folder' is not a folder"
    assert load_settings(None, {"model": "given"}).model == "given"
    monkeypatch.setenv("DEEPINFER_MODEL", "a/b")
    assert load_settings(None, {}).model == "a/b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(file, encoding, newline):
    file.write_bytes(f'model = "modèle"{newline}max_num_seqs = 4{newline}'.encode(encoding))
    assert load_settings(None, {}) == V41Settings(model="modèle", max_num_seqs=4)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"max_num_seq = 1", "unknown key 'max_num_seq'; did you mean 'max_num_seqs'?"),
        (b"[backends]\ngem = 'x'", "backends: unknown key 'gem'; did you mean 'gemm'?"),
        (b"max_num_seqs = 0", "max_num_seqs: Input should be greater than 0"),
        (b"\nmodel = bare", "line 2"),
        (b"\nmodel = 'mod\xe8le'", "line 2 is not Unicode"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_named(file, content, expected):
    file.write_bytes(content)
    message = refusal(dtype="float32")
    assert message.startswith("deepinfer.toml: ")
    assert expected in message


def test_a_missing_file_is_named():
    assert refusal("absent.toml") == "absent.toml: No such file or directory"


def test_a_faulty_variable_is_named_unless_an_argument_replaces_it(monkeypatch):
    monkeypatch.setenv("DEEPINFER_BATCH_INVARIANT", "perhaps")
    assert refusal().startswith("DEEPINFER_BATCH_INVARIANT: batch_invariant: ")
    assert load_settings(None, {"batch_invariant": True}).batch_invariant


def test_a_faulty_argument_is_named():
    assert refusal(dtyp="float32") == "arguments: unknown key 'dtyp'; did you mean 'dtype'?"


def test_a_misspelt_variable_is_refused_and_a_foreign_one_is_not(monkeypatch, caplog):
    monkeypatch.setenv("DEEPINFER_SERVICE_HOST", "set by a cluster")
    assert load_settings(None, {}) == V41Settings()
    assert "DEEPINFER_SERVICE_HOST" in caplog.text
    monkeypatch.setenv("DEEPINFER_ACCELERATER", "cpu")
    assert "did you mean DEEPINFER_ACCELERATOR?" in refusal()


DECLARING = """
import json
from deepinfer_core.api import Command, Settings, hookimpl

class Own(Settings):
    {key}: int = 3
    "How many passes."

def show(settings: Settings) -> None:
    print(json.dumps(settings.declared))

@hookimpl
def deepinfer_settings():
    return Own

@hookimpl
def deepinfer_command():
    yield Command("show", show)
"""


def test_a_plugins_setting_is_spelt_like_the_cores(install_plugin, file, monkeypatch, capsys):
    install_plugin("looped", "declares_passes", DECLARING.format(key="num_passes"))
    assert load_settings(None, {}).num_passes == 3
    file.write_text('num_passes = 4\nswa_replay = "off"')
    assert load_settings(None, {}).num_passes == 4
    monkeypatch.setenv("DEEPINFER_NUM_PASSES", "5")
    monkeypatch.setenv("DEEPINFER_SWA_REPLAY_TOKENS", "150")
    assert load_settings(None, {}).num_passes == 5
    assert load_settings(None, {"num_passes": 6}).num_passes == 6

    assert main(["show", "--num-passes", "7", "--no-quantize-attention-output"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "num_passes": 7,
        "swa_replay": "off",
        "swa_replay_tokens": 150,
        "quantize_attention_output": False,
    }
    assert main(["generate", "--help"]) == 0
    assert "How many passes. Default: 3." in capsys.readouterr().out

    assert refusal(num_pases=1) == "arguments: unknown key 'num_pases'; did you mean 'num_passes'?"
    assert refusal(num_passes="x").startswith("arguments: num_passes: ")
    assert refusal(plugins={"enabled": []}).startswith("deepinfer.toml: unknown key 'num_passes'")


def test_two_plugins_cannot_declare_one_setting(install_plugin):
    install_plugin("other", "declares_replay", DECLARING.format(key="swa_replay"))
    assert refusal() == "the plugins 'other' and 'v41' both declare 'swa_replay'"
    assert load_settings(None, {"plugins": {"enabled": []}}).swa_replay == "exact"
    assert main(["--help"]) == 0


def test_settings_that_a_program_made_are_checked_against_the_plugins():
    checked = with_declared(Settings(swa_replay_tokens="200"))
    assert (checked.swa_replay, checked.swa_replay_tokens) == ("exact", 200)
    assert checked.model_fields_set == {"swa_replay_tokens"}
    with pytest.raises(SettingsError, match="did you mean 'swa_replay'"):
        with_declared(Settings(swa_reply="off"))
    with pytest.raises(SettingsError, match=r"^swa_replay: "):
        with_declared(Settings(swa_replay="some"))


def test_assignments_are_text_unless_they_are_lists_tables_or_quoted():
    assert assignment("--set", ["a", "b"], "007") == {"a": {"b": "007"}}
    assert assignment("--set", ["a"], '[1, "x"]') == {"a": [1, "x"]}
    assert assignment("--set", ["a"], '"[x"') == {"a": "[x"}
    with pytest.raises(SettingsError, match="not a key"):
        assignment("--set", ["a", ""], "1")


tables = st.dictionaries(
    st.sampled_from("abc"),
    st.recursive(st.integers(0, 3), lambda inner: st.dictionaries(st.sampled_from("abc"), inner)),
)


def leaves(table, path=()):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


@settings(max_examples=50)
@given(tables, tables)
def test_merging_keeps_every_later_value_and_changes_neither_table(earlier, later):
    before = repr((earlier, later))
    merged = set(leaves(merge([earlier, later])))
    assert set(leaves(later)) <= merged <= {*leaves(earlier), *leaves(later)}
    assert repr((earlier, later)) == before

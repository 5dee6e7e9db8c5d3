"""revision, tokenizer, chat_template and hf_overrides take effect, and count in the identity."""

import shutil

import pytest

from deepinfer_core.api import StartupError
from deepinfer_core.config import load_settings
from deepinfer_core.loader import identify_model
from deepinfer_core.text import Tokenizer
from tests.checkpoint.oracle import assert_same_scores, edit_json, reload, start, tiny
from tests.deepseek_v41.support import TINY
from tests.support.checkpoints import FIRST_WORD

HELLO = [{"role": "user", "content": "hello"}]


def changed_parts(model, **settings):
    plain = identify_model(load_settings(None, {"model": str(model)}))
    other = start(model, **settings).engine.model_identity
    assert other == identify_model(load_settings(None, {"model": str(model), **settings}))
    return {part for part in plain if plain[part] != other[part]}


def test_revision(hub, tmp_path):
    (old := tiny(seed=1)).save_pretrained(folder := tmp_path / "model")
    commit = hub.push("owner/model", folder, "v1")
    (new := tiny(seed=2)).save_pretrained(folder)
    hub.push("owner/model", folder)
    for revision, model in [(None, new), ("v1", old), (commit, old)]:
        assert_same_scores("owner/model", model, revision=revision)
    assert changed_parts("owner/model", revision="v1") == {"weights"}
    with pytest.raises(StartupError, match="no revision 'v2'"):
        start("owner/model", revision="v2")
    with pytest.raises(StartupError, match="only a model on the Hub has a revision"):
        start(folder, revision="v1")


def test_tokenizer(tiny_llama, hub, tmp_path):
    other = shutil.copytree(tiny_llama, tmp_path / "other")
    edit_json(other / "added_tokens.json", hello=FIRST_WORD)
    edit_json(other / "tokenizer_config.json", chat_template="{{ messages[0].content }}!")
    hub.push("owner/other", other)
    for name in (other, "owner/other"):
        engine = start(tiny_llama, tokenizer=name).engine
        assert list(engine.encode_chat(HELLO).token_ids) == [FIRST_WORD, ord("!")]
        assert changed_parts(tiny_llama, tokenizer=name) == {"tokenizer", "chat_template"}
    assert not hub.shards_sent
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        start(tiny_llama, tokenizer=tmp_path)


def test_chat_template(tiny_llama, tmp_path):
    source = "<{{ messages[0].content }}>"
    (file := tmp_path / "mine.jinja").write_text(source)
    for template in (source, file):
        engine = start(tiny_llama, chat_template=template).engine
        assert bytes(engine.encode_chat(HELLO).token_ids) == b"<hello>"
        assert changed_parts(tiny_llama, chat_template=template) == {"chat_template"}
    with pytest.raises(StartupError, match=r"cannot read .*mistyped\.jinja"):
        start(tiny_llama, chat_template=tmp_path / "mistyped.jinja")


def test_a_chat_template_replaces_a_models_own_format():
    engine = start(TINY, chat_template="{{ messages[0].content }}").engine
    assert (
        engine.encode_chat(HELLO).token_ids
        == Tokenizer.load(TINY).backend.encode("hello", add_special_tokens=False).ids
    )


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 2.0}


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": YARN}, YARN),
        ({"rope_parameters": YARN}, YARN),
        ({"rope_scaling": None}, {"rope_type": "default"}),
        ({"rope_theta": 90.0}, LINEAR | {"rope_theta": 90.0}),
    ],
)
def test_rope_is_overridden_in_either_spelling(overrides, meant, older, tmp_path):
    tiny(rope_parameters=LINEAR | {"rope_theta": 500.0}).save_pretrained(tmp_path)
    expected = reload(tmp_path, rope_parameters={"rope_theta": 500.0} | meant)
    if older:
        edit_json(tmp_path / "config.json", "rope_parameters", rope_scaling=LINEAR, rope_theta=500)
    assert_same_scores(tmp_path, expected, hf_overrides=overrides)


def test_layers_can_be_left_out(tmp_path):
    tiny().save_pretrained(tmp_path)
    overrides = '{"num_hidden_layers": 1}'
    assert_same_scores(tmp_path, reload(tmp_path, num_hidden_layers=1), hf_overrides=overrides)


def test_overrides_are_part_of_both_identities(tiny_llama):
    overrides = {"rms_norm_eps": 0.1}
    assert changed_parts(tiny_llama, hf_overrides=overrides) == {"config"}
    plain, other = start(tiny_llama), start(tiny_llama, hf_overrides=overrides)
    assert plain.engine.state_identity != other.engine.state_identity


def test_overrides_from_several_sources_are_joined(tmp_path, monkeypatch):
    (file := tmp_path / "a.toml").write_text("hf_overrides = { a = 1, b = 1, c = 1 }")
    monkeypatch.setenv("DEEPINFER_HF_OVERRIDES", '{"b": {"x": 2}, "c": 2}')
    settings = load_settings(file, {"hf_overrides": {"c": None}})
    assert settings.hf_overrides == {"a": 1, "b": {"x": 2}, "c": None}

"""`deepinfer bench serve`."""

import json
import tomllib

from deepinfer_bench.clients import Timing
from deepinfer_bench.common import _toml
from deepinfer_bench.serve import summary
from deepinfer_core.cli import main
from tests.serve.servers import API_KEY


def bench(server, *flags, key=API_KEY):
    lengths = ["--input-tokens=31", "--output-tokens=4", "--requests=3"]
    return main(["bench", "serve", f"--url={server.url}", f"--api-key={key}", *lengths, *flags])


def test_clients_turns_and_a_long_prompt_reach_the_server(agent, tmp_path, capsys):
    before = agent.metrics()["prompt_tokens_total"]
    flags = ["--concurrency=2", "--turns=2", "--long-prompt=500", f"--out={tmp_path}"]
    assert bench(agent, *flags) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["clients"], line["requests"], line["output_tokens"]) == (2, 6, 24)
    assert line["earlier_turns_cached"] == round(32 / 35, 4), "whole pages"
    warm_up, timed = 2 * 31 + 500, 3 * (31 + 66) + 500
    assert agent.metrics()["prompt_tokens_total"] - before == warm_up + timed
    assert json.loads((tmp_path / "serve.json").read_text()) == [line]
    assert (tmp_path / "serve.png").read_bytes().startswith(b"\x89PNG")


def test_a_rate_and_a_refusal(agent, capsys):
    assert bench(agent, "--rate=100") == 0
    assert json.loads(capsys.readouterr().out)["rate"] == 100
    assert bench(agent, "--rate=100", key="wrong") == 2
    assert "HTTP 401" in capsys.readouterr().err


def test_the_figures():
    line = summary([Timing(0, [1, 1.1, 1.3], 3, 0, 0), Timing(1, [1.5, 2], 5, 0, 0)])
    assert line["output_tokens_per_s"] == 4
    assert line["first_token_ms"] == {"median": 750, "p99": 1000, "worst": 1000}
    assert line["gap_ms"] == {"median": 200, "p99": 500, "worst": 500}


def test_settings_reach_its_own_server_as_they_were():
    settings = {"model": 'a "b"\\é', "seed": 1, "plugins": {"enabled": [], "a-b": {"c": True}}}
    assert tomllib.loads("\n".join(_toml(settings | {"dtype": None}))) == settings

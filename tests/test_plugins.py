"""Finding plugins, choosing among their offers, and what happens when one is broken."""

import itertools
import textwrap

import pytest

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings, SettingsError, StartupError
from deepinfer_core.engine.startup.survey import survey

HEADER = """
from deepinfer_core.api import Offer, Options, hookimpl
from deepinfer_core.reference import ReferenceGemm
from deepinfer_core.reference.platform import CpuPlatform
"""
PLATFORM = """
@hookimpl
def deepinfer_platform(settings):
    yield Offer("toy", lambda: CpuPlatform(settings), priority=99)
"""
FAULTS = {
    "import raises": ("raise OSError('no driver')", "no driver"),
    "import exits": ("raise SystemExit('no driver')", "no driver"),
    "syntax": ("def (", "SyntaxError"),
    "misspelt hook": ("@hookimpl\ndef deepinfer_gem(): ...", "deepinfer_gem"),
    "misspelt argument": ("@hookimpl\ndef deepinfer_gemm(targt): ...", "targt"),
    "hook raises": ("@hookimpl\ndef deepinfer_gemm(): import no_such_library", "no_such_library"),
    "not an offer": ("@hookimpl\ndef deepinfer_gemm(): yield ReferenceGemm", "only Offer"),
}
# Python imports a module once, so each test's plugins need new names.
MODULE_NUMBERS = itertools.count()


@pytest.fixture
def plugin(install_plugin):
    def install(name, source):
        module = f"plugin_under_test_{next(MODULE_NUMBERS)}"
        install_plugin(name, module, HEADER + textwrap.dedent(source))

    return install


@pytest.fixture
def start(tiny_llama):
    return lambda **given: LLM(tiny_llama, **{"accelerator": "cpu", "max_num_seqs": 2} | given)


def gemms(*offers):
    lines = (f"    yield Offer({offer}, build=lambda: ReferenceGemm(target))\n" for offer in offers)
    return "@hookimpl\ndef deepinfer_gemm(target):\n" + "".join(lines)


def gemm_choice(**given):
    choices = survey(Settings(accelerator="cpu", **given), with_model=False).choices
    return next(choice for choice in choices if choice.kind == "gemm")


def statuses(**given):
    plugins = survey(Settings(accelerator="cpu", **given), with_model=False).plugins
    return {status.name: status for status in plugins}


def test_the_best_usable_offer_is_chosen_and_each_other_has_a_reason(plugin):
    plugin("one", gemms("'b', priority=90", "'absent', priority=99, unsupported='needs a chip'"))
    plugin("two", gemms("'a', priority=90", "'exact', priority=80, batch_invariant=True"))
    plugin("three", gemms("'odd', priority=-1"))
    choice = gemm_choice()
    assert choice.chosen == "a", "a tie goes by name, not by the order of discovery"
    reasons = {"absent": "needs a chip", "b": "a ranks higher", "odd": "is taken only by name"}
    assert reasons.items() <= choice.passed_over.items()

    invariant = gemm_choice(batch_invariant=True)
    assert (invariant.chosen, invariant.passed_over["a"]) == ("exact", "is not batch-invariant")
    assert gemm_choice(backends={"gemm": "odd"}).chosen == "odd"
    assert gemm_choice(plugins={"enabled": ["one"]}).chosen == "b"
    assert statuses(plugins={"enabled": ["one"]})["two"].state == "disabled"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"backends": {"gemm": "absent"}}, "gemm 'absent' cannot be used: needs a chip"),
        ({"backends": {"gemm": "quick"}, "batch_invariant": True}, "not batch-invariant"),
        ({"backends": {"gemm": "quik"}}, "did you mean 'quick'"),
        ({"backends": {"gemm": "quick"}, "plugins": {"enabled": []}}, "no plugin offers"),
        ({"accelerator": "cpus"}, "did you mean 'cpu'"),
        ({"plugins": {"enabled": ["mines"]}}, "did you mean 'mine'"),
        ({"plugins": {"mines": {}}}, "did you mean 'mine'"),
        ({"plugins": {"mine": {"size": 1}}}, "plugins.mine: unknown key 'size'"),
    ],
)
def test_what_was_named_is_never_replaced(plugin, start, given, cause):
    plugin("mine", gemms("'quick'", "'absent', unsupported='needs a chip'"))
    with pytest.raises(StartupError, match=cause):
        start(**given)


@pytest.mark.parametrize(("source", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_broken_plugin_stops_only_those_who_name_it(plugin, start, caplog, source, cause):
    plugin("faulty", source)
    with start() as llm:
        assert llm.generate("Hi", SamplingParams(max_tokens=1))[0].outputs
    assert "'faulty' is broken" in caplog.text and cause in caplog.text
    status = statuses()["faulty"]
    assert status.state == "broken" and cause in status.detail

    for naming in (
        {"plugins": {"enabled": ["faulty"]}},
        {"plugins": {"faulty": {}}},
        {"backends": {"gemm": "faulty"}},
    ):
        with pytest.raises(StartupError, match=f"(?s)'faulty' is broken.*{cause}"):
            start(**naming)


def test_a_broken_accelerator_does_not_fall_back_to_the_cpu(plugin, start):
    plugin("toy", "raise OSError('no driver')")
    with pytest.raises(StartupError, match="'toy' is broken: OSError: no driver"):
        start(accelerator="toy")


@pytest.mark.parametrize("named", ["toy", "auto"])
def test_a_plugin_that_is_in_use_is_not_dropped_half_way(plugin, start, named):
    plugin("chips", PLATFORM + FAULTS["hook raises"][0])
    with pytest.raises(StartupError, match=r"'chips' is broken.*no_such_library"):
        start(accelerator=named)


def test_a_chosen_offer_that_cannot_be_built_stops_start_up(plugin, start):
    plugin(
        "mine", "@hookimpl\ndef deepinfer_gemm(): yield Offer('bad', lambda: 1 / 0, priority=99)"
    )
    with pytest.raises(StartupError, match="gemm 'bad' failed to start: ZeroDivisionError"):
        start()


def test_a_disabled_plugin_is_not_imported(plugin, tmp_path):
    plugin("mine", f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    statuses(plugins={"enabled": []})
    assert not list(tmp_path.iterdir())
    statuses()
    assert list(tmp_path.iterdir())


def test_each_engine_has_its_own_plugins_and_options(plugin, start):
    source = """
        class Mine(Options):
            sign: int = 1

        class Signed(ReferenceGemm):
            def linear(self, weight, **options):
                plain = super().linear(weight, **options)
                return lambda x: plain(x) * self.sign

        @hookimpl
        def deepinfer_options():
            return Mine

        @hookimpl
        def deepinfer_gemm(target):
            gemm = Signed(target)
            gemm.sign = target.settings.plugins.options("mine", Mine).sign
            yield Offer("signed", lambda: gemm, priority=99)
    """
    plugin("mine", source)
    engines = [start(plugins=given) for given in ({"mine": {"sign": -1}}, {}, {"enabled": []})]
    params = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
    negated, plain, without = (llm.generate("Hi", params)[0].outputs[0] for llm in engines)
    assert negated.token_ids != plain.token_ids == without.token_ids
    with pytest.raises(SettingsError, match=r"plugins\.mine\.sign"):
        start(plugins={"mine": {"sign": "up"}})


def test_a_plugin_can_supply_the_platform(plugin, start):
    plugin("chips", PLATFORM)
    with start(accelerator="auto") as llm:
        assert llm.engine.settings.accelerator == "toy"
        assert llm.generate("Hi", SamplingParams(max_tokens=1))[0].outputs


@pytest.mark.parametrize("chip", ["nvidia", "ascend"])
def test_enabling_a_plugin_enables_those_that_it_depends_on(chip):
    found = statuses(plugins={"enabled": [chip]})
    assert {name for name in found if found[name].state == "loaded"} == {
        chip,
        "vendor",
        "batch",
        "cpu",
        "models",
        "offload",
        "quant",
        "v41",
    }

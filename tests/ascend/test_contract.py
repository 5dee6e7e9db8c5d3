"""Every call of the plugin, against torch-npu's wheel. That does not import without CANN, so it is
read as an archive: its operators' schemas and shape functions, and its Python's signatures."""

import ast
import inspect
import math
import re
import subprocess
import sys
import traceback
import zipfile
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import deepinfer_ascend
from tests.ascend.support import prompts, sampled, start

RELEASE = "torch-npu==2.13.0"
PLUGIN = Path(deepinfer_ascend.__file__).parent


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "download", RELEASE, "--dest", folder, "--no-deps"]
    command += ["--only-binary=:all:", "--platform=manylinux_2_28_x86_64", "--python-version=3.11"]
    done = subprocess.run([*command, "--retries=1"], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"pip cannot get {RELEASE}: {done.stderr.strip().splitlines()[-1]}")
    [archive] = folder.glob("*.whl")
    return zipfile.Path(archive, "torch_npu/")


@pytest.fixture(scope="module")
def declared(wheel):
    """For `custom` and `supported`, the schemas of torch-npu's operators and of PyTorch's."""
    text = (wheel / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text("utf-8")
    sections = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    schemas = {
        name: [entry if isinstance(entry, str) else entry["func"] for entry in sections[name]]
        for name in ("custom", "supported")
    }
    return {name: {s.partition("(")[0]: s for s in each} for name, each in schemas.items()}


def parse(path):
    return ast.parse(path.read_text("utf-8"))


def shape_functions(wheel):
    """Define them without registering any, since that cannot be undone."""
    functions, names = {}, {"torch": torch, "math": math, "m": None, "torch_npu": MagicMock()}
    names["impl"] = lambda _, name: lambda function: functions.setdefault(name, function)
    for node in parse(wheel / "op_plugin/meta/_meta_registrations.py").body:
        if isinstance(node, ast.FunctionDef | ast.Assign):
            with suppress(NameError):  # It needs one of the imports.
                exec(compile(ast.Module([node], []), "torch-npu", "exec"), names)
    return functions


def call_sites(pattern):
    """Return the file, line and name of each call in the plugin whose callee matches."""
    return {
        (path.name, node.lineno, found[1])
        for path in PLUGIN.glob("*.py")
        for node in ast.walk(parse(path))
        if isinstance(node, ast.Call) and (found := re.fullmatch(pattern, ast.unparse(node.func)))
    }


def run_a_model(folder, watch=None):
    with start(folder, self_check=False, enforce_eager=True) as llm, watch or nullcontext():
        params = {"top_p": 0.9, "presence_penalty": 1, "logit_bias": {3: 1}, "logprobs": 2}
        assert llm.generate(prompts(130, 1, 200), sampled(3, **params))[0].outputs


def test_each_operator_call_fits_its_schema_and_shapes(
    wheel, declared, torch_npu, tiny_llama, tiny_moe, monkeypatch
):
    documentation = (wheel / "_op_plugin_docs.py").read_text("utf-8")
    shapes, reached = shape_functions(wheel), set()
    library = torch.library.Library("npu_contract", "DEF")

    def checked(name, double):
        assert f'"{name}",' in documentation
        library.define(declared["custom"][name])
        library.impl(name, shapes[name], "Meta")

        def call(*args, **kwargs):
            caller = traceback.extract_stack(limit=2)[0]
            reached.add((Path(caller.filename).name, caller.lineno, name))
            on_meta = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
            # PyTorch's dispatcher holds the arguments' names, order and types to the schema.
            expected = getattr(torch.ops.npu_contract, name)(*on_meta[0], **on_meta[1])
            result = double(*args, **kwargs)
            for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
            return result

        return call

    try:
        for name in torch_npu.operators.__all__:
            monkeypatch.setattr(torch_npu, name, checked(name, getattr(torch_npu, name)))
        run_a_model(tiny_llama)
        run_a_model(tiny_moe)
        with pytest.raises(RuntimeError, match="axis"):
            torch_npu.npu_swiglu(torch.ones(2, 2), axis=1)
    finally:
        library._destroy()
    ours = {site for site in reached if site[0] != Path(__file__).name}
    assert ours == call_sites(r"torch_npu\.(\w+)")


def test_no_step_uses_an_operator_of_pytorchs_that_the_npu_lacks(declared, torch_npu, tiny_moe):
    """torch-npu would run it on the host: slowly, and never in a graph."""
    used = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            used.add(func)
            return func(*args, **kwargs or {})

    run_a_model(tiny_moe, Watch())

    def is_there(operator):
        kinds = "ExplicitAutograd", "ImplicitAutograd"
        on_any_device = (operator.has_kernel_for_dispatch_key(f"Composite{k}") for k in kinds)
        name = operator.name().removeprefix("aten::")
        return {name, f"{name}.out"} & declared["supported"].keys() or any(on_any_device)

    assert torch.ops.aten.mm.dtype in used and not is_there(torch.ops.aten.geqrf.default)
    assert [operator.name() for operator in used if not is_there(operator)] == []


def test_the_device_functions_have_the_doubles_signatures(wheel, torch_npu):
    """The other tests show that the plugin's calls fit the double."""
    files = "__init__", "graphs", "memory", "streams", "utils"
    nodes = [node for name in files for node in parse(wheel / f"npu/{name}.py").body]
    real = {n.name: n for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}

    def compare(double, node):
        if isinstance(node, ast.ClassDef):
            methods = {n.name: n for n in node.body if isinstance(n, ast.FunctionDef)}
            for name, method in vars(double).items():
                if inspect.isfunction(method) and not name.startswith("_"):
                    compare(method, methods[name])
            arguments = methods.get("__new__") or methods["__init__"]
            names = [argument.arg for argument in arguments.args.args][1:]
        else:
            arguments, names = node, [argument.arg for argument in node.args.args]
        ours = list(inspect.signature(double).parameters)
        assert ours == names[: len(ours)], node.name
        assert len(names) - len(ours) <= len(arguments.args.defaults), node.name

    names = {name for *_, name in call_sites(r"(?:self\._|torch_npu\.)?npu\.([\w.]+)")}
    assert {"NPUGraph", "is_available", "utils.get_cann_version"} <= names
    exported = (wheel / "npu/__init__.py").read_text("utf-8")
    for path in names:
        double, name = eval(path, vars(torch_npu.npu)), path.rpartition(".")[2]
        assert "." in path or f'"{name}"' in exported
        compare(double, real[name])


def test_the_hccl_group_is_made_as_torch_npu_makes_its_own(wheel, torch_npu):
    tree = parse(wheel / "_init/registry/distributed.py")
    text, double = ast.unparse(tree), torch_npu.hccl.ProcessGroupHCCL
    assert all(f"pg_options.{name} = " in text for name in double.Options.__slots__)
    assert (
        "_C._distributed_c10d.ProcessGroupHCCL(store, group_rank, group_size, pg_options)" in text
    )
    header = (wheel / "include/torch_npu/csrc/distributed/ProcessGroupHCCL.hpp").read_text("utf-8")
    assert all(f" {name}(" in header for name in ("alltoall_base", "shutdown", "abort"))

"""Plugins are found by their pyproject.toml, so a new one is checked without being listed here."""

import ast
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from email import message_from_string
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PLUGINS = sorted(
    project.parent
    for pattern in ("deepinfer_*/pyproject.toml", "plugins/*/pyproject.toml")
    for project in ROOT.glob(pattern)
)
BUNDLED = {
    f"deepinfer_{name}": name for name in ("batch", "cpu", "models", "offload", "quant", "v41")
}
LITTER = ("__pycache__", "build", "*.egg-info", ".*")

each_plugin = pytest.mark.parametrize("folder", PLUGINS, ids=lambda folder: folder.name)


def pyproject(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def name_of(folder):
    return pyproject(folder)["project"]["name"]


def package_of(folder):
    [package] = pyproject(folder)["tool"]["setuptools"]["package-dir"]
    return package


def sources(folder):
    """Return the package's files, relative to its folder."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [
        path
        for path in files
        if path.name not in ("pyproject.toml", "README.md")
        and not any(Path(part).match(skip) for part in path.parts for skip in (*LITTER, "tests"))
    ]


def imports(folder):
    for path in sources(folder):
        if path.suffix == ".py":
            for node in ast.walk(ast.parse((folder / path).read_text())):
                if isinstance(node, ast.Import):
                    yield from ((path, alias.name.split(".")) for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield from ((path, [*node.module.split("."), a.name]) for a in node.names)


def ours(requirements):
    return [r for r in map(Requirement, requirements) if r.name.startswith("deepinfer")]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy to build in, since setuptools leaves files beside the sources."""
    copy = tmp_path_factory.mktemp("a checkout")
    for folder in {ROOT / "deepinfer_core", ROOT / "plugins", *PLUGINS}:
        if folder.parent == ROOT:
            shutil.copytree(folder, copy / folder.name, ignore=shutil.ignore_patterns(*LITTER))
    for file in ROOT.iterdir():
        if file.is_file():
            shutil.copy(file, copy)
    return copy


def build(folder, out):
    """Call the backend as pip does. Return the resolver's metadata, and the wheel."""
    system = pyproject(folder)["build-system"]
    script = f"""
import sys
sys.path[:0] = {system.get("backend-path", [])}
import {system["build-backend"]} as backend
out = sys.argv[1]
info = backend.prepare_metadata_for_build_wheel(out)
backend.build_wheel(out, metadata_directory=out + "/" + info)
"""
    done = subprocess.run([sys.executable, "-Pc", script, out], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    [metadata], [wheel] = out.glob("*.dist-info/METADATA"), out.glob("*.whl")
    return metadata.read_text(), zipfile.Path(wheel)


def requirements(metadata):
    return ours(message_from_string(metadata).get_all("Requires-Dist"))


def contents(wheel):
    return {name for name in wheel.root.namelist() if ".dist-info" not in name and name[-1] != "/"}


def root_files(checkout):
    folders = [checkout / "deepinfer_core", *(checkout / "plugins" / name for name in BUNDLED)]
    return {f"{folder.name}/{path}" for folder in folders for path in sources(folder)}


def test_the_core_resolves_plugins_by_folder_and_its_wheel_holds_no_path(checkout, tmp_path):
    metadata, wheel = build(checkout, tmp_path)
    folders = {name_of(f): (checkout / f.relative_to(ROOT)).as_uri() for f in PLUGINS}
    assert requirements(metadata)
    for requirement in requirements(metadata):
        assert requirement.url == folders[requirement.name]
        assert "extra" in str(requirement.marker)

    [info] = (path for path in wheel.iterdir() if path.name.endswith(".dist-info"))
    built = requirements((info / "METADATA").read_text())
    assert len(built) == len(requirements(metadata))
    assert not any(requirement.url for requirement in built)
    assert contents(wheel) == root_files(checkout)
    points = (info / "entry_points.txt").read_text()
    assert all(f"{name} = {package}.plugin" in points for package, name in BUNDLED.items())


def test_the_source_archive_builds_the_same_wheel(checkout, tmp_path):
    script = "import sys, plugins.build_backend as backend; backend.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=checkout, check=True)
    [archive] = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(tmp_path / "unpacked", filter="data")
    [unpacked] = (tmp_path / "unpacked").iterdir()
    _, wheel = build(unpacked, tmp_path)
    assert contents(wheel) == root_files(checkout)


@pytest.mark.slow(quick=r"nvidia|serve")
@each_plugin
def test_a_plugins_wheel_holds_its_whole_folder(checkout, folder, tmp_path):
    folder = checkout / folder.relative_to(ROOT)
    _, wheel = build(folder, tmp_path)
    assert contents(wheel) == {f"{package_of(folder)}/{path}" for path in sources(folder)}


def test_no_index_can_satisfy_one_of_our_pins():
    versions = {name_of(f): pyproject(f)["project"]["version"] for f in [ROOT, *PLUGINS]}
    for folder in [ROOT, *PLUGINS]:
        project = pyproject(folder)["project"]
        for group in [project["dependencies"], *project.get("optional-dependencies", {}).values()]:
            for requirement in ours(group):
                assert "+" in versions[requirement.name]
                assert str(requirement.specifier) == f"=={versions[requirement.name]}"


def test_an_extra_names_every_plugin_that_it_needs():
    """Only the root's pins are rewritten, so pip would ask an index for one that it left out."""
    needs = {name_of(f): ours(pyproject(f)["project"]["dependencies"]) for f in PLUGINS}
    root = pyproject(ROOT)
    extras = {
        extra: {requirement.name for requirement in ours(group)}
        for extra, group in root["project"]["optional-dependencies"].items()
    }
    for names in extras.values():
        assert {need.name for name in names for need in needs[name]} <= {"deepinfer", *names}
        assert names <= extras["all"]
    for folder in PLUGINS:
        if name_of(folder) in extras["all"]:
            path = folder.relative_to(ROOT).as_posix()
            assert root["tool"]["uv"]["sources"][name_of(folder)]["path"] == path
            assert f"-e ./{path}" in (ROOT / "requirements-dev.txt").read_text()


@pytest.mark.parametrize("chip", ["nvidia", "ascend"])
def test_a_chip_brings_the_adapters_and_only_its_own_extra_brings_torch_npu(chip):
    needs = pyproject(ROOT / f"deepinfer_{chip}")["project"]["dependencies"]
    assert "deepinfer-vendor" in {requirement.name for requirement in ours(needs)}
    extras = pyproject(ROOT)["project"]["optional-dependencies"]
    groups = {**extras, "its own": needs}
    assert [name for name, group in groups.items() if "torch-npu" in str(group)] == ["ascend"]


def test_the_import_rules_of_make_lint_cover_every_package():
    rules = pyproject(ROOT)["tool"]["importlinter"]
    installed = [folder for folder in PLUGINS if not folder.name.startswith("example_")]
    plugins = {*BUNDLED, *map(package_of, installed)}
    assert set(rules["root_packages"]) == {"deepinfer_core", *plugins}
    [of_the_core] = (c for c in rules["contracts"] if c.get("source_modules") == ["deepinfer_core"])
    assert plugins <= set(of_the_core["forbidden_modules"])


@each_plugin
def test_a_plugin_imports_only_the_plugins_that_it_depends_on(folder):
    project = pyproject(folder)["project"]
    groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    declared = {name_of(folder), *(r.name for group in groups for r in ours(group))}
    strangers = {package_of(other) for other in PLUGINS if name_of(other) not in declared}
    assert not [(path, name) for path, name in imports(folder) if name[0] in strangers]


def trespasses(source):
    """Return where a module assigns to what it imported, or imports the core's private names."""
    nodes, imported, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                imported.add(alias.asname or alias.name.partition(".")[0])
                path = f"{getattr(node, 'module', '')}.{alias.name}"
                found += [path] * ("deepinfer_core" in path and "._" in path)
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            target = node
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            target = node.args[0]
        else:
            continue
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        found += [ast.unparse(node)] * (getattr(target, "id", None) in imported)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "from deepinfer_core.reference import ReferenceGemm as Gemm\nGemm.linear = None",
        "import torch\ndef late(): setattr(torch.cuda, 'Stream', None)",
        "import sys\nsys.modules['deepinfer_core.engine'] = None",
        "from deepinfer_core.reference.sampler import _truncate",
    ],
)
def test_a_patch_or_a_private_name_is_noticed(source):
    assert trespasses(source)


@pytest.mark.parametrize("name", ["deepinfer-ascend", "deepinfer-nvidia", "deepinfer-vendor"])
def test_a_hardware_plugin_patches_nothing(name):
    [folder] = (folder for folder in PLUGINS if name_of(folder) == name)
    modules = [path for path in sources(folder) if path.suffix == ".py"]
    assert modules and not [each for m in modules for each in trespasses((folder / m).read_text())]

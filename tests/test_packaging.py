"""The package list and the layering. scripts/release checks the wheel."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ["__version__", "errors", "files", "log", "network", "formats", "compiler", "ipc", "device"]
LAYERS += [
    "api",
    "protocol",
    "pool",
    "transport",
    "client",
    "serve",
    "training",
    "games",
    "bench",
    "onnxruntime",
    "cli",
]
SOURCES = sorted((ROOT / "clpool").rglob("*.py"))


def imports():
    """Every import in the source, those inside functions too, as (file, its layer, the dotted name's parts)."""
    for path in SOURCES:
        layer = path.relative_to(ROOT / "clpool").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield str(path.relative_to(ROOT)), layer, (prefix + alias.name).split(".")


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert sorted(listed) == sorted({*folders, "clpool.kernels", "clpool.config", "clpool.clients"})


def test_a_package_imports_only_from_those_above_it():
    upward = [
        (file, ".".join(name))
        for file, layer, name in imports()
        if name[0] == "clpool"
        and layer not in ("__init__", "__main__")
        and name[1:2] not in [[above] for above in LAYERS[: LAYERS.index(layer) + 1]]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_cycle():
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in SOURCES}
    needs = {module: set() for module in modules}
    for file, _, name in imports():
        importer = file.removesuffix(".py").replace("/", ".").removesuffix(".__init__")
        imported = next((x for x in (".".join(name), ".".join(name[:-1])) if x in modules), None)
        if imported and importer != "clpool":  # the top module only lists the public names
            needs[importer].add(imported)
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(modules)


def test_a_client_imports_no_pool_device_or_compiler_code():
    program = "import sys, clpool; clpool.connect, clpool.BlockingClient; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert "clpool.client.session" in loaded
    assert [name for name in loaded if name.startswith(("clpool.pool", "clpool.device", "clpool.compiler"))] == []


@pytest.mark.parametrize(
    ("module", "allowed"),
    [
        ("pyopencl", {"device"}),
        ("trio", {"api", "pool", "transport", "client", "serve", "bench", "cli"}),
        ("onnx", {"formats"}),
        ("typer", {"cli"}),
        ("rich", {"cli"}),
        (
            "clpool.formats",
            {"__init__", "formats", "api", "pool", "protocol", "client", "serve", "training", "games", "cli"},
        ),
    ],
)
def test_a_dependency_stays_in_its_packages(module, allowed):
    parts = module.split(".")
    assert [file for file, layer, name in imports() if name[: len(parts)] == parts and layer not in allowed] == []


def test_a_checkout_that_shadows_the_installed_package_finds_its_kernels_and_settings():
    program = "from importlib.resources import files; print(files('clpool.kernels'), files('clpool.config'), sep='\\n')"
    found = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=ROOT, text=True)
    assert [Path(line).resolve() for line in found.splitlines()] == [ROOT / "kernels", ROOT / "config"]

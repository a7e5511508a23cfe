"""The package's shape: few files on top, imports that point one way, and no patched classes."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import torchqkern

PACKAGE = Path(torchqkern.__file__).parent
# A part imports only itself and the parts after it. "" is the package's own __init__.py.
ORDER = ["__main__", "cli", "hf", "", "_info", "distributed", "_recipes", "_architectures"]
ORDER += ["_gguf", "nn", "_kv", "_stored", "_weights", "_ops", "_startup"]
ORDER += ["_backends", "reference", "_formats"]
# The packages that import by a computed name, and the folder whose files each loads that way.
LOADS_A_FOLDER = {
    "torchqkern._architectures": "torchqkern._architectures.",
    "torchqkern._formats": "torchqkern._formats.ggml.",
}


def loaded_by(node, package, modules):
    """The dotted names that a statement or a call imports, of modules or of what is in them."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        base = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{base}.{alias.name}" for alias in node.names]
    loaders = ("import_module", "__import__")
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(loaders):
        name = node.args[0]
        if package in LOADS_A_FOLDER and not isinstance(name, ast.Constant):
            return [module for module in modules if module.startswith(LOADS_A_FOLDER[package])]
        assert isinstance(name, ast.Constant), (
            f"{package} imports {ast.unparse(name)}: spell it out"
        )
        return [resolve_name(name.value, package)]
    return []


def imports_of(root):
    """For each module, the package's modules that it imports, in a function or for types too."""
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in sorted(root.rglob("*.py"))
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            for target in loaded_by(node, name.rpartition(".")[0], graph):
                while target and target not in graph:
                    target = target.rpartition(".")[0]
                graph[name.removesuffix(".__init__")] |= {target} - {""}
    return graph


def upward(graph):
    def rank(module):
        return ORDER.index([*module.split("."), ""][1])

    return sorted(f"{a} imports {b}" for a in graph for b in graph[a] if rank(b) < rank(a))


def cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_the_top_has_at_most_six_files():
    assert len([path.name for path in PACKAGE.iterdir() if path.is_file()]) <= 6


def test_imports_point_one_way():
    assert upward(imports_of(PACKAGE)) == []


def test_no_imports_form_a_cycle():
    assert cycle(imports_of(PACKAGE)) == []


@pytest.mark.parametrize(
    "code",
    [
        "import torchqkern.hf.a",
        "def f():\n    from torchqkern.hf.a import name",
        "if TYPE_CHECKING:\n    from ..hf import a",
        "importlib.import_module('torchqkern.hf.a')",
        "import_module('..hf.a', __package__)",
        "__import__('torchqkern.hf.a')",
    ],
)
def test_each_way_to_import_is_seen(code, tmp_path):
    for name, text in {"hf/a.py": "from torchqkern import nn", "nn/__init__.py": code}.items():
        path = tmp_path / "torchqkern" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    graph = imports_of(tmp_path / "torchqkern")
    assert upward(graph) == ["torchqkern.nn imports torchqkern.hf.a"]
    assert set(cycle(graph)) == {"torchqkern.nn", "torchqkern.hf.a"}


def test_no_class_of_torch_or_transformers_is_patched(tmp_path):
    """In a new process, which sees the classes before torchqkern is imported."""
    command = [sys.executable, Path(__file__).with_name("patched_classes.py"), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "after torchqkern: []",
        "after three patches: ['LlamaMLP.forward', 'Module.extra', 'PreTrainedModel.dequantize']",
    ]

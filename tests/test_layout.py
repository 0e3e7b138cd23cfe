"""Which way imports point, and where vLLM's private names may be used."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in (ROOT / "vllm_ssd").rglob("*.py")
}
# What each part of the package may import, besides itself and the kernels.
LAYERS = {
    "compat": set(),
    "portable": {"compat"},
    "config": {"compat"},
    "tree": set(),
    "control": {"tree"},
    "link": {"config", "tree"},
    "verify": {"compat", "config", "tree"},
    "drafter": {"compat", "config", "link", "portable", "trace", "tree"},
    "sources": {"advice", "compat", "config", "control", "link", "portable", "trace"}
    | {"tree", "verify"},
    "worker": {"compat", "config", "control", "link", "portable", "sources", "verify"},
}
# Only these plug in the paper's modes and the fleet, and only if an option asks.
PLUGS = {"vllm_ssd.drafter.start", "vllm_ssd.worker.parts", "vllm_ssd.worker.config"}
# vLLM's interface for its users, and what it documents for plugins.
PUBLIC_VLLM = {
    *("vllm", "vllm.envs", "vllm.config", "vllm.logger", "vllm.exceptions"),
    *("vllm.sampling_params", "vllm.engine.arg_utils", "vllm.triton_utils.dispatcher"),
    *("vllm.platforms", "vllm.platforms.cpu", "vllm.v1.kv_cache_interface"),
    *("vllm.v1.attention.backend", "vllm.v1.attention.selector"),
    "vllm.v1.worker.gpu.spec_decode.speculator_config",
}
OUTSIDE_COMPAT = [name for name in SOURCES if not name.startswith("vllm_ssd.compat")]


def imports(module, package):
    """Those inside functions count too."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in SOURCES else node.module for name in names}
    return {name for name in found if name.split(".")[0] == package}


def part(module):
    return module.partition(".")[2].partition(".")[0]


def test_no_import_circles():
    graph = {module: imports(module, "vllm_ssd") for module in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    modules = [module for module in SOURCES if part(module) == layer]
    for module in modules:
        allowed = (
            LAYERS[layer] | {layer} | ({"paper", "fleet"} if module in PLUGS else set())
        )
        assert {part(name) for name in imports(module, "vllm_ssd")} <= allowed, module
    assert modules


def test_the_default_path_loads_neither_the_paper_nor_the_fleet():
    code = f"import sys, {', '.join(PLUGS)}\n"
    code += "import vllm_ssd.worker.model, vllm_ssd.worker.head\n"
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {part(name) for name in loaded if name.startswith("vllm_ssd.")}
    assert "sources" in parts and not parts & {"paper", "fleet"}


def test_only_compat_imports_vllms_internals():
    used = {
        (name, module) for module in OUTSIDE_COMPAT for name in imports(module, "vllm")
    }
    assert used and {one for one in used if one[0] not in PUBLIC_VLLM} == set()


def test_only_compat_touches_another_objects_private_attributes():
    touched = {
        ast.unparse(node)
        for module in set(OUTSIDE_COMPAT) - {"vllm_ssd.portable.pytorch"}
        for node in ast.walk(SOURCES[module])
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in ("_replace", "_asdict", "_fields", "_make")
        and not ast.unparse(node).startswith(("torch.", "mkldnn.", "os."))
        and ast.unparse(node.value) not in ("self", "super()")
    }
    assert touched == set()

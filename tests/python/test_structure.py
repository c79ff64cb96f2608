"""The rules of the tree: who imports whom, and where PyTorch's private names stand."""

import ast
import graphlib
import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "ebbtide"

_BASE = {"_native", "_base"}
_PAGER = _BASE | {"_trace", "_pager"}
_INNER = _PAGER | {"_cpu", "_device", "_hooks"}
_PUBLIC = _INNER | {"_optim", "_checkpoint", "_session"}
#: What each part of the package may import, besides itself.
PYTHON_LAYERS = {
    "_native": set(),
    "_base": _BASE,
    "_trace": _BASE,
    "_pager": _PAGER,
    "_cpu": _PAGER,
    "_device": _PAGER | {"_cpu"},
    "_hooks": _PAGER,
    **dict.fromkeys(("_optim", "_checkpoint", "_session"), _INNER),
    **dict.fromkeys(("moe", "_config", "_cli"), _PUBLIC),
    "hf": _PUBLIC | {"moe"},
    "__init__": _PUBLIC | {"hf", "moe", "_config"},
    "__main__": {"_cli"},
}

_UNDER_A_MEMORY = ("sched/", "swap/", "io/", "optim/")
#: What each folder of src/ may include, besides itself, base/, os/ and the public headers.
C_LAYERS = {
    **dict.fromkeys(("base/", "os/", "plan/", "io/", "optim/", "moe/", "driver/"), ()),
    "swap/": ("io/",),
    "staging/": ("io/",),
    "sched/": ("plan/",),
    "tasks/": ("sched/", "optim/"),
    "memory/ram/": _UNDER_A_MEMORY,
    "memory/device/": (*_UNDER_A_MEMORY, "driver/", "memory/ram/sharing.h"),
}

#: Not private in PyTorch: most are of the standard library or of transformers.
OTHERS_PRIVATE_NAMES = {
    *("_current_frames", "_getframe", "_fields", "_replace", "_slotnames"),
    *("_queue", "_signal", "_thread", "_weight_conversions", "_run_module_as_main"),
    *("_apply_gate", "_experts_implementation", "_is_expert_parallel"),
    "_extra_state",  # a key of a state_dict, which is a stored format
}


def parsed_modules():
    """By their names within the package."""
    for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_native.pyi"]:
        yield ".".join(path.relative_to(PACKAGE).with_suffix("").parts), ast.parse(path.read_text())


MODULES = dict(parsed_modules())


def imported_by(module):
    """Wherever the import stands: in a function, or under TYPE_CHECKING."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            paths = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            home = ["ebbtide", *module.split(".")][: -node.level] if node.level else []
            home += node.module.split(".") if node.module else []
            paths = [[*home, alias.name] for alias in node.names]
        else:
            continue
        for path in (path[1:] for path in paths if path[0] == "ebbtide"):
            candidates = (path, [*path, "__init__"], path[:-1], [*path[:-1], "__init__"])
            yield next(name for name in map(".".join, candidates) if name in MODULES)


def test_python_imports_only_point_down():
    upward = [
        (module, imported)
        for module in MODULES
        for imported in imported_by(module)
        if (layer := module.partition(".")[0]) != (target := imported.partition(".")[0])
        and target not in PYTHON_LAYERS[layer]
    ]
    assert upward == []


def test_python_imports_form_no_circle():
    graph = graphlib.TopologicalSorter({module: set(imported_by(module)) for module in MODULES})
    assert set(graph.static_order()) == MODULES.keys()


def test_c_includes_only_point_down():
    upward = set()
    for path in (ROOT / "src").rglob("*.[ch]"):
        name = str(path.relative_to(ROOT / "src"))
        (layer,) = filter(name.startswith, C_LAYERS)
        allowed = (layer, "base/", "os/", "ebbtide/", *C_LAYERS[layer])
        headers = re.findall(r'^\s*#\s*include "(.+)"', path.read_text(), re.MULTILINE)
        upward |= {(name, header) for header in headers if not header.startswith(allowed)}
    assert upward == set()


def is_private(name):
    return re.fullmatch(r"_(?!ebbtide_)[a-zA-Z]\w*", name) is not None


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def own_names():
    for module, tree in MODULES.items():
        yield from module.split(".")
        for node in ast.walk(tree) if module != "_base.torch_private" else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] if is_on_self(node) else []


def foreign_names(tree, own, pytorchs):
    """A name of our own may also be PyTorch's. Then only `self` shows that ours is meant."""
    formatted = (node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr))
    fragments = {part for node in formatted for part in node.values}
    for node in set(ast.walk(tree)) - fragments:
        if isinstance(node, ast.Attribute):
            if node.attr not in own or (node.attr in pytorchs and not is_on_self(node)):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            yield from ".".join(dotted).split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from set(re.split(r"[\s.]+", node.value)) - own
        elif isinstance(node, ast.ClassDef) and node.bases:
            methods = (item.name for item in node.body if isinstance(item, ast.FunctionDef))
            yield from pytorchs.intersection(methods)


def test_private_names_of_pytorch_stand_in_one_module():
    weight = torch.zeros(1)
    examples = (torch, weight, weight.untyped_storage(), torch.nn.Module(), torch.optim.Optimizer)
    pytorchs = {name for example in examples for name in dir(example)}
    own = set(own_names())
    found = {
        (module, name)
        for module, tree in MODULES.items()
        if module != "_base.torch_private"
        for name in foreign_names(tree, own, pytorchs)
        if is_private(name) and name not in OTHERS_PRIVATE_NAMES
    }
    assert found == set()

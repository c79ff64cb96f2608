"""What importing the package does, and what it must not."""

import subprocess
import sys
from pathlib import Path

import ebbtide
import torch

DATA = Path(__file__).parent / "data"

# Looks at every loaded module of PyTorch's, and into the classes and containers that each has.
COMPARISON = """
import sys
import torch

def contents(value):
    if isinstance(value, dict):
        return [*value, *value.values()]
    return [*value] if isinstance(value, list | set) else []

def state(modules):
    found = {}
    for module in modules:
        for name, value in list(vars(sys.modules[module]).items()):
            is_class = issubclass(type(value), type) and str(value.__module__).startswith("torch")
            members = dict(vars(value)) if is_class else {}
            for member, item in {"": value, **members}.items():
                inside = contents(item) if type(item).__module__ in BUILT_IN else []
                found[module, name, member] = [item, *inside]
    return found

def registered():
    kinds = ("BackendSelect", "CPU", "CompositeExplicitAutograd")
    kernels = [sorted(torch._C._dispatch_get_registrations_for_dispatch_key(k)) for k in kinds]
    stacks = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return sorted(torch._C._dispatch_get_all_op_names()), kernels, stacks, hooks

BUILT_IN = ("builtins", "collections")
modules = [name for name in sys.modules if name.split(".")[0] == "torch"]
before, was_registered = state(modules), registered()
import ebbtide
after = state(modules)
for key in before.keys() | after.keys():
    if list(map(id, before.get(key, ()))) != list(map(id, after.get(key, ()))):
        print("changed:", *key)
if registered() != was_registered:
    print("changed: what is registered with the dispatcher or with autograd")
for module in {"torch._dynamo", "torch.export._trace"} & (sys.modules.keys() - set(modules)):
    print("loaded:", module)
"""


def test_importing_changes_nothing_in_pytorch():
    run = subprocess.run([sys.executable, "-c", COMPARISON], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, ""), run.stderr


def test_pickles_that_name_the_earlier_modules_open():
    stored = torch.load(DATA / "pickle-v1.pt", weights_only=False)
    layer, optimizer = stored["layer"], stored["optimizer"]
    assert stored["policy"] == ebbtide.Policy(swap_layers=2)
    assert isinstance(stored["error"], ebbtide.BudgetError)
    assert stored["report"].steps == 0
    assert type(optimizer) is ebbtide.AdamW
    layer(torch.ones(3, 4)).sum().backward()
    optimizer.step()
    assert optimizer.state[layer.router.weight]["step"] == 2

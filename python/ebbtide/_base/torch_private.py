"""Every private name of PyTorch's that Ebbtide uses, so that a new release breaks only this file.

Importing it loads neither the compiler nor `torch.export`, and changes nothing.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils import _foreach_utils, _python_dispatch, _pytree

_C: Any = torch._C
_autograd = _C._autograd
_modules = nn.modules.module
_optimizer: Any = sys.modules["torch.optim.optimizer"]


def _optional(name: str) -> Any:
    """None in an older release."""
    return getattr(_C, name, None)


# Tensors and storages

version: Callable[[Tensor], int] = attrgetter("_version")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
#: The address of the C++ object behind a tensor or a storage.
implementation: Callable[[Tensor | torch.UntypedStorage], int] = attrgetter("_cdata")
#: The `implementation` of a tensor's storage. It stays when the bytes leave a device.
storage_id: Callable[[Tensor], int] = _C._storage_address
has_storage: Callable[[Tensor], bool] = _C._has_storage
storage_use_count: Callable[[int], int] = _C._storage_Use_Count
swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
forbid_address = _optional("_set_storage_data_ptr_access_error_msg")
allow_address = _optional("_clear_storage_data_ptr_access_error_msg")
is_zero_tensor = methodcaller("_is_zerotensor")
is_wrapped_by_functorch = _C._functorch.is_functorch_wrapped_tensor
sparse_indices, sparse_values = methodcaller("_indices"), methodcaller("_values")
parse_to = _C._nn._parse_to
make_subclass = Tensor._make_subclass
MAKE_SUBCLASS = (Tensor, "_make_subclass")
#: The descriptor of `Tensor.data`.
DATA = _C.TensorBase.data
METHODS_WITHOUT_ELEMENTS = ("_is_view", "_is_zerotensor", "_has_compatible_shallow_copy_type")
PROPERTIES_WITHOUT_ELEMENTS = ("_base", "_version")
TYPED_STORAGE = "_typed_storage"


def likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test, in C, that as many tensors have the classes, dispatch keys, types, devices, shapes
    and strides that these have now. It keeps none of them alive."""
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    check: Callable[..., bool] = guards.check
    return check


# Dispatch

no_torch_function = _C.DisableTorchFunction
no_subclass_function = _C.DisableTorchFunctionSubclass
no_torch_dispatch = _C._DisableTorchDispatch
no_functorch = _C._DisableFuncTorch
DispatchMode = _python_dispatch.TorchDispatchMode
push_dispatch_mode = _C._push_on_torch_dispatch_stack
dispatch_keys = _C._dispatch_keys
BACKEND_SELECT = _C.DispatchKey.BackendSelect
schema, operator_name = attrgetter("_schema"), attrgetter("_opname")
destroy_library = methodcaller("_destroy")
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
no_autocast = _C._DisableAutocast
uses_mkldnn, use_mkldnn = _C._get_mkldnn_enabled, _C._set_mkldnn_enabled
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


def has_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack() or _C._len_torch_function_stack())


# Operators

fused_adamw = torch._fused_adamw_
copy_each, norm_of_each = torch._foreach_copy_, _C._VariableFunctions._foreach_norm
product_of_each, multiply_each = torch._foreach_mul, torch._foreach_mul_
UNSAFE_VIEW = "_unsafe_view"
#: These treat the n-th tensors of their lists apart from the others.
LIST_PREFIXES = ("_foreach_", "_amp_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")
FLAT_COLLECTIVES = ("_allgather_base_", "_reduce_scatter_base_")
#: The classes for which clipping and the optimizers choose their list operators.
clipping_types = _foreach_utils._foreach_supported_types
optimizer_types = _optimizer._foreach_supported_types


def takes_list_operators(parameters: list[Tensor]) -> bool:
    """Whether a stock optimizer chooses them for a group of these, unless it is told."""
    return bool(_optimizer._default_to_fused_or_foreach(parameters, False)[1])


#: The only method of its own, with access to a whole group, that a stock optimizer's step calls.
GATHER_GROUP = "_init_group"
STATE_CONVERSION = (torch.optim.Optimizer, "_process_value_according_to_param_policy")


# Autograd

current_node = _C._current_autograd_node
node_number, next_node_number = methodcaller("_sequence_nr"), _autograd._get_sequence_nr
keeps_graph = _autograd._get_current_graph_task_keep_graph
after_backward = torch.autograd.Variable._execution_engine.queue_callback
keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter
#: `backward()` and `grad()` both go through this function.
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")
ACCUMULATOR = _C._functions.AccumulateGrad
#: Attributes of a node's class: its `autograd.Function`, and the start of each saved tensor's name.
FUNCTION_OF_NODE, SAVED_PREFIX = "_forward_cls", "_raw_saved_"
accumulation_hooks = attrgetter("_post_accumulate_grad_hooks")
function_saved_tensors = _C._FunctionBase.saved_tensors.__get__
saving_hooks_are_allowed = _autograd._saved_tensors_hooks_is_enabled
top_saving_hooks = _autograd._top_saved_tensors_default_hooks
push_saving_hooks = _autograd._push_saved_tensors_default_hooks
pop_saving_hooks = _autograd._pop_saved_tensors_default_hooks
FORBID_SAVING_HOOKS = (_autograd, "_saved_tensors_hooks_disable")
#: Selective checkpointing refuses a user's hooks around it, and looks past those with these.
INTERNAL_HOOK_MARKS = {"_checkpoint_internal": True, "_user_hooks": None}
#: PyTorch's thread-local state. Unlike Python's, it goes along to autograd's threads.
put_in_tls, is_in_tls, get_from_tls = _C._stash_obj_in_tls, _C._is_key_in_tls, _C._get_obj_in_tls
remove_from_tls = _optional("_remove_obj_from_tls")
#: In `torch.utils.checkpoint`: what selective checkpointing keeps a result in, and what holds the
#: function of a checkpoint that is not reentrant.
CHECKPOINT_CACHE_ENTRY, CHECKPOINT_FRAME = "_VersionWrapper", "_CheckpointFrame"
#: Inside a dispatch mode, an alias shares the version of its source only under this.
sharing_versions = functools.partial(
    _C._SetExcludeDispatchKeyGuard, _C.DispatchKey.ADInplaceOrView, False
)
gelu_approximation = attrgetter("_saved_approximate")


def packed_by(node: Any, name: str) -> object:
    """What a pack hook gave for one of a node's inputs. None if the node has not saved it."""
    return getattr(getattr(node, f"_raw_saved_{name}", None), "data", None)


def result_dtype(node: Any, index: int = 0) -> torch.dtype:
    dtype: torch.dtype = node._input_metadata[index].dtype
    return dtype


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_transforming() -> bool:
    """Under `torch.func`, forward-mode differentiation or `torch.jit.trace`."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return _C._are_functorch_transforms_active() or is_dual or _C._get_tracing_state() is not None


def drop_gradient_hooks(tensor: Any) -> None:
    tensor._backward_hooks = tensor._post_accumulate_grad_hooks = None


# Modules

children, parameters, buffers = map(attrgetter, ("_modules", "_parameters", "_buffers"))
forward_hooks = attrgetter("_forward_pre_hooks", "_forward_hooks")
backward_hooks = attrgetter("_backward_pre_hooks", "_backward_hooks")
GLOBAL_FORWARD_HOOKS = (_modules._global_forward_pre_hooks, _modules._global_forward_hooks)
#: `Module.to` and its kin all go through this method.
MODULE_CONVERSION = (nn.Module, "_apply")


class ModuleWithConversion(nn.Module):
    def _around_conversion(self, convert: Callable[[], object]) -> None:
        convert()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._around_conversion(functools.partial(super()._apply, fn, recurse))
        return self


# The compiler

#: For decorators: unlike `torch.compiler.disable`, it loads the compiler only at the first call.
disable_dynamo = _disable_dynamo
COMPILED_CALL = "_compiled_call_impl"
compiled_call = attrgetter(COMPILED_CALL)
COMPILED_CHILD = "_orig_mod"
COMPILED_FRAME = "compile_wrapper"


def is_compiled_function(function: object) -> bool:
    is_wrapper = hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapper and not getattr(function, "_torchdynamo_disable", False)


def anything_compiled() -> bool:
    return bool(torch._dynamo.convert_frame.output_codes.seen)


def never_compile(function: Any) -> None:
    torch._dynamo.eval_frame.skip_code(function.__code__)


def compiler_callbacks() -> Any:
    return torch._dynamo.callback.callback_handler


def compiled_entry() -> tuple[Any, str]:
    """A compiled function calls this before it checks its inputs."""
    return torch._dynamo.eval_frame, "_callback_from_stance"


def backend_name(callback: object) -> str:
    """Of the callback that `compiled_entry` gives."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return getattr(callback, "compiler_name", "")


#: In Inductor's generated code: what makes a view, checks only shapes, and selects a device.
VIEW_FUNCTION, SHAPE_CHECK = "reinterpret_tensor", "assert_size_stride"
DEVICE_SCOPE = "_DeviceGuard"
#: In its kernels for the CPU: an atomic addition, and a thread's own part of a reduction.
CPU_ATOMIC, THREADS_SUM = re.compile(r"(?<![.\w])atomic_add(_vec)?[(<]"), "_arr[tid]"
#: The mark of a function that takes its inputs as one list, and empties it.
BOXED_CALL = "_boxed_call"


def inductor_call() -> tuple[Any, str]:
    from torch._inductor.output_code import CompiledFxGraph

    return CompiledFxGraph, "__call__"


def aot_eager_compiler() -> tuple[Any, str]:
    from torch._dynamo.backends import debugging

    return debugging, "boxed_nop"


def aligned_call(call: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """If this is Inductor's wrapper for misaligned inputs: what it calls, and how to make it."""
    from torch._inductor.utils import align_inputs_from_check_idxs as align

    if not getattr(call, "__qualname__", "").startswith(f"{align.__name__}."):
        return None
    options = dict(inspect.getclosurevars(call).nonlocals)
    return options.pop("model"), functools.partial(align, **options)


def is_mutating(operator: object) -> bool:
    return hasattr(operator, "_schema") and bool(schema(operator).is_mutable)


def compiled_node(frame: FrameType | None) -> Any:
    """The autograd node whose compiled forward has led to this frame, if any."""
    while frame and frame.f_code.co_name != COMPILED_FRAME:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            node = frame.f_locals["ctx"]
            return node if hasattr(getattr(node, FUNCTION_OF_NODE, None), "_aot_id") else None
        frame = frame.f_back
    return None


def saved_results(node: Any, count: int) -> range:
    """Which of the results of that forward go to `save_for_backward`."""
    function = getattr(node, FUNCTION_OF_NODE)
    outer, of_subclasses = function.metadata, function.maybe_subclass_metadata
    inner = of_subclasses.fw_metadata if of_subclasses else outer
    if outer.tokens or outer.num_outputs_rng_offset:  # wrappers shift the results then
        return range(0)
    saved = getattr(outer, "tensors_saved_for_backwards_with_vc_check_slice", None)
    return range(count)[inner.num_forward : (saved or outer.tensors_saved_for_backwards_slice).stop]


def export_tracer() -> tuple[Any, str]:
    from torch.export import _trace

    return _trace, "_export_to_torch_ir"


def export_wrapper_mark() -> tuple[Any, str, Any] | None:
    """A function of a strict export's, and an attribute that has the compiler trust it."""
    exporting = sys.modules.get("torch._dynamo.functional_export")
    if wrapper := getattr(exporting, "ModuleToTrace", None):
        trusted = torch._dynamo.variables.misc.produce_trampoline_autograd_apply
        return wrapper.forward, "_origin", trusted
    return None


# Several processes

local_tensor = attrgetter("_local_tensor")
active_ddp: Any = nn.parallel.DistributedDataParallel._get_active_ddp_module
ddp_parameters, ddp_has_rebuilt = map(attrgetter, ("_module_parameters", "_has_rebuilt_buckets"))
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"
ignore_in_ddp: Any = nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
UNFLATTEN_STATE = "_unflatten_optim_state_dict"
FSDP_MARK = "_is_fsdp_managed_module"
PIPELINE_STAGE = ("torch.distributed.pipelining.stage", "_PipelineStageBase")


def group_store(group: Any) -> Any:
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def shard_start(tensor: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as place

    return tuple(place(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def no_grad_cell(outer: Any) -> Any:
    """Holds the function that the no-grad wrapper of one of the clipping functions calls."""
    return next(cell for cell in outer.__closure__ if cell.cell_contents is outer.__wrapped__)


# Devices


@dataclass(frozen=True)
class DeviceCalls:
    """The first five take a device's index, and are None in a build that has no such device."""

    raw_stream: Any
    memory_stats: Any
    reset_memory_peaks: Any
    memory_fraction: Any
    set_memory_fraction: Any
    storage_at: Callable[[int, torch.device, int], torch.UntypedStorage]


def _device_calls(extension: Any, prefix: str) -> DeviceCalls:
    def find(name: str) -> Any:
        return getattr(extension, prefix + name, None)

    return DeviceCalls(
        find("getCurrentRawStream"),  # not torch_npu's NoWait variant, which leaves its queue full
        find("memoryStats"),
        find("resetPeakMemoryStats"),
        find("getMemoryFraction"),
        find("setMemoryFraction"),
        extension._construct_storage_from_data_pointer,
    )


def cuda_calls() -> DeviceCalls:
    return _device_calls(_C, "_cuda_")


def npu_calls() -> DeviceCalls:
    """Its operators take every storage for one of its own class, which PyTorch does not make."""
    return _device_calls(sys.modules["torch_npu"]._C, "_npu_")


configure_allocator = _optional("_accelerator_setAllocatorSettings")
allocator_snapshot: Any = torch.cuda.memory._snapshot

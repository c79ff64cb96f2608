"""How generated code is cut into steps. The texts have the forms that Inductor writes."""

import contextlib

import pytest
from ebbtide._hooks.graphs.program import RESULT, SCOPES, cut


def program_of(*lines, before=""):
    body = "".join(f"\n        {line}" for line in lines)
    return cut(f"{before}\nclass Runner:\n    def call(self, args):{body}", "call", "<test>")


def line_numbers(program):
    """Of the function's body. A result's step counts as a text."""
    return [
        f"result {step.result_index}"
        if step.result_index is not None
        else max(line for *_, line in step.code.co_lines()) - 3
        for step in program.steps
    ]


def test_a_result_is_made_once_its_memory_is_written_under_every_name():
    program = program_of(
        "size, x = args",
        "whole = allocate(size)",
        "half = reinterpret_tensor(whole, (size,))",
        "kernel(x, half)",
        "del half",
        "late = kernel(size)",
        "return (late, reinterpret_tensor(whole, (size,)), x)",
    )
    assert line_numbers(program) == [1, 2, 3, 4, "result 1", "result 2", 5, 6, "result 0"]
    assert [step.finished for step in program.steps if step.finished] == [
        ["whole"],
        ["x"],
        ["late"],
    ]


def test_only_a_long_pause_makes_a_tensor_idle_and_a_shape_check_does_not_end_it():
    pause = ["kernel(x)"] * 20
    program = program_of(
        "x, = args",
        "near = kernel(x)",
        "far = kernel(x)",
        *pause,
        "assert_size_stride(far, (1,), (1,))",
        "kernel(near)",
        *pause,
        "kernel(far, near)",
        "return ()",
    )
    assert {index: step.idle for index, step in enumerate(program.steps) if step.idle} == {
        2: ["far"]
    }


def test_a_devices_block_is_entered_once_and_cut_too():
    program = program_of(
        "x, = args",
        "with _DeviceGuard(0):",
        "    y = kernel(x)",
        "    z = kernel(y)",
        "z = kernel(z)",
        "return (y, z)",
    )
    events = []

    @contextlib.contextmanager
    def guard(index):
        events.append("enter")
        yield
        events.append("leave")

    variables = {"args": [1], "_DeviceGuard": guard, "kernel": lambda value: value + 1}
    with contextlib.ExitStack() as variables[SCOPES]:
        for step in program.steps:
            exec(step.code, variables)
            events += [variables.pop(RESULT)] if RESULT in variables else []
    assert events == ["enter", 2, "leave", 4]


@pytest.mark.parametrize(
    "lines",
    [
        ("with torch.cuda.stream(other):", "    y = kernel(x)", "return (y,)"),
        ("if x:", "    return (x,)", "return ()"),
        ("return kernel(x)",),
    ],
)
def test_what_does_not_run_straight_is_left_whole(lines):
    assert program_of("x, = args", *lines) is None


def test_only_a_kernel_whose_one_thread_gives_a_possible_result_counts_as_racing():
    kernels = {
        "scatter": "atomic_add(&out[i], v);",
        "scatter_and_sum": "atomic_add_vec<float>(out, i, v); sum_arr[tid] = s;",
        "triton": "tl.atomic_add(out, v)",
        "plain": "out[i] = v;",
    }
    before = ";".join(f"{name} = bind({text!r})" for name, text in kernels.items())
    program = program_of(*(f"{name}()" for name in kernels), "return ()", before=before)
    assert [step.races for step in program.steps] == [True, False, False, False]

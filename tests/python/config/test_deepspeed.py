import json
import re
import warnings
from pathlib import Path

import ebbtide
import pytest
from budgets import swap_descriptors
from ebbtide import Policy
from ebbtide._config import deepspeed, json_file
from hypothesis import example, given, settings
from hypothesis import strategies as st
from training import light_pass, train

SAMPLE = Path(__file__).parents[1] / "data" / "deepspeed.json"
CLEAN = SAMPLE.read_text()
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "ds_config.json"

    def save(contents):
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return save


def zero(**settings):
    return {"zero_optimization": settings}


def test_a_real_file():
    translation = deepspeed.translate(SAMPLE)
    assert translation.policy == Policy(optimizer_mode="host", optimizer_offload="all")
    assert translation.session == {
        "path": ["/var/tmp"],
        "io_block_size": 1 << 20,
        "io_depth": 32,
        "io_threads": 32,
    }
    assert translation.unused == [
        "gradient_clipping",
        "bf16",
        "zero_optimization.stage",
        "zero_optimization.offload_optimizer.pin_memory",
        "zero_optimization.offload_param.buffer_size",
        "zero_optimization.sub_group_size",
        "aio.single_submit",
    ]


@pytest.mark.parametrize(
    ("config", "policy", "session", "unused"),
    [
        ({}, {}, {}, []),
        (zero(offload_optimizer={"device": "none"}, offload_param=None), {}, {}, []),
        (zero(offload_optimizer={"device": "auto", "nvme_path": "auto"}), {}, {}, []),
        (zero(cpu_offload=True), {"optimizer_mode": "host"}, {}, []),
        ({"zero_optimization": True}, {}, {}, ["zero_optimization"]),
        ({"compile": {"offload_opt_states": True}}, {"optimizer_mode": "planned"}, {}, []),
        (
            zero(offload_optimizer={"device": "cpu", "nvme_path": "/a"})
            | {"compile": {"offload_opt_states": True}},
            {"optimizer_mode": "host"},
            {},
            ["zero_optimization.offload_optimizer.nvme_path", "compile.offload_opt_states"],
        ),
        (zero(offload_param={"device": "nvme", "nvme_path": "/a"}), {}, {"path": ["/a"]}, []),
        *(
            (
                zero(
                    offload_optimizer={"device": "nvme", "nvme_path": "/a"},
                    offload_param={"device": "nvme", "nvme_path": second},
                ),
                {"optimizer_mode": "host", "optimizer_offload": "all"},
                {"path": folders},
                [],
            )
            for second, folders in [("/a/", ["/a"]), ("/b", ["/a", "/b"])]
        ),
        (
            zero(stage=0, offload_optimizer={"device": "nvme"}),
            {},
            {},
            ["zero_optimization.stage", "zero_optimization.offload_optimizer.device"],
        ),
        ({"aio": {"thread_count": 3}}, {}, {"io_depth": 24, "io_threads": 24}, []),
        ({"aio": {"queue_depth": 8, "thread_count": 1}}, {}, {"io_depth": 8, "io_threads": 8}, []),
        ({"aio": {"queue_depth": 2048}}, {}, {"io_depth": 2048, "io_threads": 1024}, []),
        ({"aio": {"block_size": 1e9}}, {}, {"io_block_size": pytest.approx(1e9, rel=1e-4)}, []),
    ],
)
def test_each_setting(config, policy, session, unused):
    translation = deepspeed.translate(config)
    assert translation.policy == Policy(**policy)
    assert (translation.session, translation.unused) == (session, unused)


AS_SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "one line": json.dumps(json.loads(CLEAN)),
    "crlf": CLEAN.replace("\n", " // a remark\r\n"),
    "cr": CLEAN.replace("\n", " # a remark\r"),
    "block comment": CLEAN.replace('"stage"', '/* "stage": 2,\n it\'s // gone */ "stage"'),
    "trailing commas": CLEAN.replace("true}", "true,}").replace("false}", "false}, // last"),
    "single quotes": CLEAN.replace('"', "'"),
    "numbers": CLEAN.replace("1048576", "1.048576E6").replace("16,", "16.0,"),
    "repeated": CLEAN.replace('"stage": 3,', '"stage": 3, "stage": 3,'),
}


@pytest.mark.parametrize("contents", AS_SAVED.values(), ids=AS_SAVED)
def test_files_as_people_save_them(contents, saved):
    assert deepspeed.translate(saved(contents)) == deepspeed.translate(json.loads(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"nvme"', '"ssd"', "offload_optimizer.device must be one of none, cpu, nvme; it is 'ssd'"),
        ('"nvme"', "nvme", 'the value of "device" is not JSON'),
        ('"queue_depth": 16', '"queue_depth": "16"', "aio.queue_depth must be a whole number"),
        ('"stage": 3', '"cpu_offload": "no", "offload_optimizer": null}, "a": {"b": 1', "true or"),
        ('"stage": 3,', '"stage": 3, "a": True, "cpu_offload": true,', 'value of "a" is not JSON'),
        ('"stage": 3,', '"stage" 3,', "line 6 column 13"),
        ('"stage": 3,', '"stage": 3, "stage": 2,', '"stage" is given twice'),
        ('"aio"', "\u201caio\u201d", "needs straight quotes"),
        ('  "aio"', '\N{NO-BREAK SPACE}"aio"', "needs straight quotes"),
        ('"/var/tmp"', r'"D:\swap"', "line 7"),
        ('"/var/tmp"', "4", "offload_optimizer.nvme_path must be the name of a folder"),
        ('"queue_depth": 16', '"queue_depth": 1.5', "aio.queue_depth must be a whole number"),
        ('"queue_depth": 16', '"queue_depth": true', "aio.queue_depth must be a whole number"),
        ('"queue_depth": 16', '"queue_depth": 0', "aio.queue_depth must be a whole number"),
        ("1048576", '"1M"', "aio.block_size must be a whole number"),
        ("1048576", "1e999", "cannot read"),
        ('{"device": "cpu", "buffer_size": 1e8}', '"cpu"', "offload_param must be an object"),
        (CLEAN, "[]", "must hold one JSON object"),
        (CLEAN, "{,}", "line 1"),
        (CLEAN, "", "is empty"),
        (CLEAN, "[" * 100_000, "cannot read"),
        (CLEAN, "{" + "/* " * 60_000, "ends inside a comment"),
        (CLEAN, CLEAN + " " * (1 << 20), "over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named(old, new, message, saved):
    with pytest.raises(ValueError, match=re.escape(message)):
        deepspeed.translate(saved(CLEAN.replace(old, new)))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gbk"])
def test_another_encoding_is_refused(encoding, saved):
    with pytest.raises(ValueError, match="as JSON in UTF-8"):
        deepspeed.translate(saved(f"{CLEAN}// 优化器".encode(encoding)))


def test_only_a_file_needs_hjson(run_script):
    run_script("""
        import sys
        sys.modules["hjson"] = None
        import ebbtide
        ebbtide.from_deepspeed({}, "100%")[0].close()
    """)


def test_the_session_and_the_policy_train_and_one_warning_names_the_rest(disk_folder):
    config = json.loads(CLEAN.replace("/var/tmp", disk_folder).replace("1048576", "1e6"))
    with pytest.warns(UserWarning, match="aio.queue_depth, gradient_clipping, bf16") as caught:
        session, policy = ebbtide.from_deepspeed(config, "100%", io_depth=2)
    assert [warning.filename for warning in caught] == [__file__]
    assert swap_descriptors(disk_folder)
    paged = train(session=session, policy=policy, run_pass=light_pass)
    assert paged.losses == train(run_pass=light_pass).losses
    assert (
        paged.report.optimizer_state.written_bytes >= paged.report.optimizer_state.total_bytes > 0
    )


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"aio": {"queue_depth": 1e9}}, ValueError, "io_depth is from aio.queue_depth"),
        (
            zero(offload_param={"device": "nvme", "nvme_path": "/no/such/disk"}),
            ebbtide.StorageError,
            "/no/such/disk.*path is from zero_optimization.offload_param.nvme_path",
        ),
        ({"steps_per_print": 1}, UserWarning, "steps_per_print"),
        (b"{}", TypeError, "a JSON file or a dict"),
    ],
)
def test_a_failure_names_its_key_and_leaves_no_session(config, error, message):
    with warnings.catch_warnings(action="error"), pytest.raises(error, match=message):
        ebbtide.from_deepspeed(config, "100%")


SYNTAX = st.text("\"'\\/*#,:{}[] \nTrue\ufeffé", max_size=8)
NAMES = st.text("a_/*#,: é", max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | SYNTAX,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(value=VALUES, remark=SYNTAX, encoding=st.sampled_from(["utf-8", "utf-8-sig"]))
def test_remarks_and_commas_never_change_a_value(value, remark, encoding, saved):
    text = json.dumps({"key": value}, indent=1, ensure_ascii=False)
    text = re.sub(r"(?<![,\[{])\n", ",\n", text)
    text = text.replace("\n", " //" + remark.replace("\n", "") + "\r\n")
    assert json_file.read(saved(text.encode(encoding))) == {"key": value}


@seeded
@given(at=st.integers(0, len(CLEAN)), cut=st.integers(0, 9), junk=st.binary(max_size=4) | SYNTAX)
@example(at=0, cut=0, junk=b"\xff\xfe\0")
def test_any_damage_is_read_or_explained(at, cut, junk, saved):
    junk = junk if isinstance(junk, bytes) else junk.encode()
    message = "aio."
    try:
        deepspeed.translate(saved(CLEAN[:at].encode() + junk + CLEAN[at + cut :].encode()))
    except ValueError as error:
        message = str(error)
    assert re.search(r"ds_config\.json|zero_optimization|aio", message)


KEYS = [
    *(f"aio.{key}" for key in ("block_size", "queue_depth", "intra_op_parallelism")),
    *(f"zero_optimization.offload_param{key}" for key in ("", ".device", ".nvme_path")),
    "compile.offload_opt_states",
]


@seeded
@given(key=st.sampled_from(KEYS), value=VALUES | st.floats() | st.text("1e9.-+ \0", max_size=6))
def test_any_value_is_taken_or_its_key_is_named(key, value):
    config = section = zero(offload_param={"device": "nvme"})
    *parents, last = key.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[last] = value
    message = key
    try:
        deepspeed.translate(config)
    except ValueError as error:
        message = str(error)
    assert key in message

"""The models, and the ways to train them. docs/benchmarks.md says how the peers were tuned."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Targets(NamedTuple):
    against_plain_mib: int
    most_times_plain: float
    against_zero3_mib: int


class Workload(NamedTuple):
    kind: str  # as transformers names it
    config: dict[str, float]
    allowances_mib: tuple[int, ...]  # the budgets to compare, above the imports
    targets: Targets | None = None  # at some of those
    batch_shape: tuple[int, int] = (2, 512)
    slow_disk_mib: int | None = None  # the budget that is also tried on the slow disk


def _decoder(width: int, mlp_width: int, depth: int, vocabulary: int) -> dict[str, float]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 64,
        "vocab_size": vocabulary,
    }


# The slow disk moves this much in the time of one plain step, so that its balance with the cores is
# the same on every machine.
SLOW_DISK_BYTES_PER_PLAIN_STEP = 5.7e9


class SlowVariant(NamedTuple):
    options: dict[str, int]
    most_gib_moved: float  # the targets, for a workload that has others too
    most_times_plain: float | None = None


SLOW_VARIANTS = {
    "overlap": SlowVariant({"overlap": True}, 12.0),
    "8-bits": SlowVariant({"overlap": True, "state_bits": 8}, 9.0, 1.9),
    "in-backward": SlowVariant({"in_backward": True, "state_bits": 8}, 6.8, 1.4),
}

_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}

WORKLOADS = {
    "tiny": Workload(
        "llama", _decoder(128, 256, 2, 256), (256,), batch_shape=(2, 32), slow_disk_mib=256
    ),
    "gpt2": Workload("gpt2", _NO_DROPOUT, (800, 1100, 1200, 2400), Targets(1200, 1.0, 1100)),
    "llama-60m": Workload("llama", _decoder(512, 1408, 16, 8192), (600,)),
    "llama-325m": Workload(
        "llama",
        _decoder(1024, 2816, 24, 8192),
        (384, 768, 3072),
        Targets(768, 1.05, 768),
        slow_disk_mib=768,
    ),
    "llama-2b": Workload("llama", _decoder(2048, 5632, 37, 32000), (2560,)),
    "big-vocabulary": Workload(
        "llama", _decoder(512, 1408, 8, 151936) | {"tie_word_embeddings": True}, (1100,)
    ),
    "mixtral-400m": Workload("mixtral", _decoder(768, 1536, 12, 8192), (1024,)),
}


@dataclass(frozen=True)
class Zero3:
    """Sizes count elements, as DeepSpeed's do."""

    parameter_buffers: int  # with 0 the parameters stay in memory
    pipelined: bool
    sub_group_size: int
    bucket_size: int


@dataclass(frozen=True)
class Setup:
    name: str
    system: Literal["pytorch", "deepspeed", "ebbtide"]
    recompute: bool = False  # gradient checkpointing
    returns_memory: bool = False  # glibc gives each freed tensor back to the system at once
    zero3: Zero3 | None = None
    allow_mib: int | None = None  # Ebbtide with None has no session
    overlap: bool = False
    in_backward: bool = False  # which rules out clipping
    state_bits: int = 32
    on_slow_disk: bool = False
    stock: bool = False  # PyTorch's optimizer and clipping, in a session
    chunk_loss: bool = False
    compiled: bool = False  # the whole model, by torch.compile

    @property
    def trains_as_plain(self) -> bool:
        return not self.in_backward and self.state_bits == 32


PLAIN = Setup("plain", "pytorch")
CHECKPOINTING = Setup("checkpointing", "pytorch", recompute=True, returns_memory=True)
ZERO3_FASTEST = Setup("zero3-fastest", "deepspeed", zero3=Zero3(0, True, 2**22, 2**22))
ZERO3_SMALLEST = Setup(
    "zero3-smallest",
    "deepspeed",
    recompute=True,
    returns_memory=True,
    zero3=Zero3(2, False, 2**22, 2**20),
)
PEERS = (PLAIN, CHECKPOINTING, ZERO3_FASTEST, ZERO3_SMALLEST)


def budgeted(allow_mib: int, *, overlap: bool = True) -> Setup:
    return Setup(f"ebbtide-{allow_mib}", "ebbtide", allow_mib=allow_mib, overlap=overlap)


def slowed(workload: Workload) -> list[Setup]:
    if not (allow_mib := workload.slow_disk_mib):
        return []
    return [
        Setup(
            f"slow-{allow_mib}-{name}", "ebbtide", allow_mib=allow_mib, on_slow_disk=True, **options
        )
        for name, (options, *_) in SLOW_VARIANTS.items()
    ]


def compared(workload: Workload) -> list[Setup]:
    return [*PEERS, *map(budgeted, workload.allowances_mib), *slowed(workload)]


def targeted(workload: Workload) -> list[Setup]:
    """Those that a target is judged by."""
    if not (targets := workload.targets):
        return []
    ours = dict.fromkeys(map(budgeted, (targets.against_plain_mib, targets.against_zero3_mib)))
    return [PLAIN, *ours, ZERO3_SMALLEST]

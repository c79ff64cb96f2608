"""A comparison's results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from disk import DIRECTIONS, FIO, Rates
from results import OUR_UPDATE, Results, Spread, peak_mib, step_seconds
from runs import WARM_UP_STEPS, Outcome
from setups import PLAIN
from targets import judge

BEGIN, END = "<!-- bench/compare.py writes from here -->", "<!-- to here -->"


def markdown(results: Results) -> str:
    parts = [results.machine, *_disk_beside_training(results)]
    if verdicts := [
        (v.target, v.measured, "met" if v.met else "**missed**") for v in judge(results)
    ]:
        parts += ["### Targets", _table(("Target", "Measured", ""), verdicts)]
    for model, setups in results.training.items():
        parts += [f"### Training `{model}`", _training(setups), *_slow_disk(setups)]
    if results.disk:
        parts += ["### The disk queue", _disk(results.disk)]
    if results.update:
        parts += ["### The update", _update(results.update)]
    return "\n\n".join(parts)


def put_in_page(page: str, results: Results) -> str:
    head, begun, rest = page.partition(BEGIN)
    _, ended, tail = rest.partition(END)
    if not (begun and ended):
        raise ValueError(f"the page needs the lines {BEGIN} and {END}")
    return f"{head}{BEGIN}\n\n{markdown(results)}\n\n{END}{tail}"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _disk_beside_training(results: Results) -> Iterator[str]:
    runs = [run for setups in results.training.values() for own in setups.values() for run in own]
    if probed := [run for run in runs if run.disk_write_rate]:
        write = Spread.of(run.disk_write_rate / 1e9 for run in probed).text(1, " GB/s")
        read = Spread.of(run.disk_read_rate / 1e9 for run in probed).text(1, " GB/s")
        yield f"Between the training runs, the disk wrote {write} and read {read}."


def _training(setups: dict[str, list[Outcome]]) -> str:
    plain = step_seconds(setups.get(PLAIN.name, []))
    header = ("Set-up", "Peak, MiB", "s/step", "Against plain", "GiB read", "written", "Stolen, s")
    rows = (
        (
            f"`{name}`",
            peak_mib(runs).text(0),
            Spread.of(step_seconds(runs)).text(2),
            Spread.of_ratios(step_seconds(runs), plain).text(2, "x") if plain else "",
            f"{Spread.of(run.read_bytes for run in runs).median / 2**30:.1f}",
            f"{Spread.of(run.written_bytes for run in runs).median / 2**30:.1f}",
            f"{Spread.of(run.stolen_seconds for run in runs).median:.1f}",
            f"{len(runs)} x {len(runs[0].step_seconds) - WARM_UP_STEPS}",
        )
        for name, runs in sorted(setups.items(), key=lambda item: -peak_mib(item[1]).median)
    )
    return _table((*header, "Rounds x timed steps"), rows)


def _slow_disk(setups: dict[str, list[Outcome]]) -> Iterator[str]:
    if rates := [
        r.slow_disk_rate / 1e9 for own in setups.values() for r in own if r.slow_disk_rate
    ]:
        yield f"The slow disk moved {Spread.of(rates).text(2, ' GB/s')}."


def _disk(contenders: dict[str, list[Rates]]) -> str:
    def cells(runs: list[Rates], direction: str) -> tuple[str, str]:
        rates, fio = ([run[direction] for run in own] for own in (runs, contenders.get(FIO, [])))
        share = Spread.of_ratios(rates, fio).text(2) if fio else ""
        return Spread.of(rate / 1e9 for rate in rates).text(1), share

    def processor(runs: list[Rates]) -> str:
        costs = [key for direction in DIRECTIONS if (key := f"{direction}_cpu") in runs[0]]
        return " / ".join(f"{Spread.of(r[key] for r in runs).median * 1e12:.0f}" for key in costs)

    header = ("", "Write, GB/s", "Of fio", "Read, GB/s", "Of fio", "Processor ms/GB", "Rounds")
    rows = (
        (name, *cells(runs, "write"), *cells(runs, "read"), processor(runs), len(runs))
        for name, runs in contenders.items()
    )
    return _table(header, rows)


def _update(cases: dict[str, dict[str, list[float]]]) -> str:
    rows = (
        (
            case,
            name,
            Spread.of(rate / 1e6 for rate in rates).text(0),
            Spread.of_ratios(contenders[OUR_UPDATE], rates).text(2, "x"),
            len(rates),
        )
        for case, contenders in cases.items()
        for name, rates in contenders.items()
    )
    return _table(("Case", "", "Mparam/s", "Ebbtide's speed against it", "Rounds"), rows)

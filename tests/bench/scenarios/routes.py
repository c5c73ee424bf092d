"""Start-up and reload by the number of routes, without rules and with 200 in every route.

The routes share their rules through an anchor, or each has patterns and scopes of its own. The
first reload finds the same file, and the second finds the rules of every route changed.
"""

import functools
import signal
import statistics
import time

from tests.bench import client, contenders, messages, report, upstreams, usage
from tests.bench.rig import Failed
from tests.bench.scenarios.lists import RULES

COUNTS = (1, 100, 1000)
PATIENCE = 300


def _own_rules(route):
    """Short, so that 200,000 of them fit in a file. One in ten starts with a wildcard."""
    return {
        f"*_{route}_{n}" if n % 10 == 9 else f"s{route}_{n}_*": (
            "deny" if n % 2 else {"scopes": f"s{route}:{n}"}
        )
        for n in range(200)
    }


def _gate(count, settings, rig, upstream):
    url = upstream.process.url + messages.PATH
    others = {f"route-{n}": {"upstream": url, **settings(n)} for n in range(1, count)}
    return contenders.gate(rig, upstream, settings(0), routes=others)


SETTINGS = {
    "": lambda _route: {},
    "+rules": lambda _route: {"tools": RULES},
    "+own": lambda route: {"tools": _own_rules(route)},
}
CONTENDERS = {
    f"{count}{label}": functools.partial(_gate, count, settings)
    for label, settings in SETTINGS.items()
    for count in COUNTS
}


def _change_all_rules(target):
    file = target.process.config_file
    text = file.read_text()
    was, now = ("_*", ".*") if "_*" in text else (".*", "_*")
    file.write_text(text.replace(was, now))


def _reload(target):
    with (target.process.folder / "stderr").open() as log:
        log.read()
        start, said = time.perf_counter(), ""
        target.process.child.send_signal(signal.SIGHUP)
        while "reloaded the configuration" not in (said := said + log.read()):
            if "not reloaded" in said or time.perf_counter() - start > PATIENCE:
                raise Failed(f"{target.name} did not reload: {said[:600]}")
            time.sleep(0.002)
    return time.perf_counter() - start


def _round(rig, target):
    process, headers = target.process, messages.call_headers(rig.tokens[1])
    process.stop()
    start = time.perf_counter()
    process.start()
    client.expect_answer(target, headers)
    started, start_cpu = time.perf_counter() - start, usage.cpu_seconds(process)
    at_rest = usage.resident(process)
    reloaded, reload_cpu = _reload(target), usage.cpu_seconds(process) - start_cpu
    quiet = client.worst_delay(rig, target, lambda: time.sleep(rig.seconds / 2))
    changed = []
    _change_all_rules(target)
    worst = client.worst_delay(rig, target, lambda: changed.append(_reload(target)))
    times = started, start_cpu, reloaded, reload_cpu, *changed
    return *times, quiet, worst, at_rest, usage.resident(process)


def run(rig):
    targets, rows = rig.line_up(CONTENDERS, upstreams.fixed(rig)), []
    for target in targets:
        client.prove(rig, target)
    results = rig.interleaved(targets, functools.partial(_round, rig))
    for target, rounds in zip(targets, results, strict=True):
        *times, quiet, worst, at_rest, after = zip(*rounds, strict=True)
        labels = ("to first answer ms", "start CPU ms", "reload ms", "reload CPU ms", "changed ms")
        rows.append(
            {
                "routes": target.name,
                **{
                    label: report.milliseconds(statistics.median(each))
                    for label, each in zip(labels, times, strict=True)
                },
                "worst call ms": report.milliseconds(max(quiet)),
                "in a reload ms": report.milliseconds(max(worst)),
                "MB at rest": report.megabytes(statistics.median(at_rest)),
                "MB after": report.megabytes(statistics.median(after)),
            }
        )
    report.table(rows)

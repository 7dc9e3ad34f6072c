"""`stoker bench --url`: load a server that is already running."""

from __future__ import annotations

import dataclasses

from stoker.cli.bench import report
from stoker.cli.bench.client import Client
from stoker.cli.bench.load import LoadGenerator, Workload
from stoker.cli.options import BenchArgs


def bench_url(url: str, model: str | None, args: BenchArgs) -> None:
    client = Client(url, args.api_key, args.timeout)
    model = model or client.first_model()
    load = LoadGenerator(client, model, args, args.vocab_size)
    load.warm_up()
    result = load.run(Workload.from_args(args))
    facts = {"url": client.url, "model": model, "seed": load.seed}
    if args.json:
        report.print_json(facts | dataclasses.asdict(result))
    else:
        report.print_facts(facts)
        report.print_table({"note": result})
    report.raise_if_any_failed([result])

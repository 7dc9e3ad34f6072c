"""`stoker cache`: lists or clears the packed weights that starts have kept, or a --kv-cache-dir."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence

from stoker.checkpoint import kv_folder
from stoker.checkpoint.weight_cache import Entry, cache_folder, entries, leftovers, shrink_to
from stoker.cli.options import CacheArgs
from stoker.cli.terminal import one_line
from stoker.errors import StokerError
from stoker.machine import describe_bytes


def run_cache(args: CacheArgs) -> None:
    found: Sequence[Entry | kv_folder.Holding]
    try:
        if args.kv_cache_dir:
            found = kv_folder.holdings(folder := kv_folder.root_of(args.kv_cache_dir))
            if args.action == "clear":
                kv_folder.clear(folder)
        else:
            folder = cache_folder()
            found = shrink_to(0) if args.action == "clear" else entries() + leftovers()
    except OSError as error:
        raise StokerError(
            f"Cannot {args.action} {error.filename or 'the cache'} ({error.strerror}): check its "
            f"owner{'' if args.kv_cache_dir else ', or set STOKER_CACHE_DIR'}."
        ) from None
    if args.json:
        files = [entry._asdict() for entry in found]
        print(json.dumps({"folder": folder, "files": files}, indent=2, default=str))
        return
    if found and args.action == "list":
        _print_table(found)
    total = describe_bytes(sum(entry.size for entry in found))
    noun = "model" if args.kv_cache_dir else "file"
    amount = f"{len(found)} {noun}{'s' * (len(found) > 1)}, {total}," if found else "Nothing"
    print(one_line(f"{amount} {'deleted from' if args.action == 'clear' else 'in'} {folder}"))


def _print_table(found: Sequence[Entry | kv_folder.Holding]) -> None:
    rows = [("model", "format", "size", "last used")]
    for entry in found:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        model = entry.model or "(damaged, or of another version)"
        rows.append((one_line(model), one_line(entry.format), describe_bytes(entry.size), used))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("   ".join(map(str.ljust, row, widths)).rstrip())
    print()

"""Each line of a batch file is a request or has a problem, and the second reading agrees."""

import json
import tempfile
from pathlib import Path

from stoker.cli.batch.requests import URLS, open_input, read_lines
from stoker.errors import StartError

TEXT = (
    '{"custom_id": "é", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}\r\n\n'
    '{"custom_id": 2, "url": "/score", "body": {"model": "tuned", "stream": false}}'
)
SEEDS = [TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32-be")]
WORDS = [*b'2 1.5 NaN true null [] {} "" "\\ud800" "GET" \xff \xef\xbb\xbf'.split(), b"[" * 3000]
ROUNDS = 1000

_folder = tempfile.TemporaryDirectory()


def run(data):
    (path := Path(_folder.name, "batch.jsonl")).write_bytes(data)
    try:
        with open_input(str(path)) as file:
            first, second = (list(read_lines(file, "m", {"tuned": "adapter"})) for _ in range(2))
    except StartError as error:
        assert b"\0" in data[:4] or data[:2] in (b"\xff\xfe", b"\xfe\xff"), error
        return
    assert [line.id for line in first] == [line.id for line in second]
    assert len({line.id for line in first}) == len(first)
    for line in first:
        assert line.problem or (line.url in URLS and isinstance(json.loads(line.body), dict))
        json.dumps([line.custom_id, str(line.problem)], ensure_ascii=False).encode()

"""`stoker doctor` on a model with recurrent layers."""

import json

from stoker.cli.main import main
from tests.support.checkpoints import random_model, save
from tests.support.internals import plan_of
from tests.support.running import start


def test_the_state_is_planned_as_in_a_real_start(tmp_path, capsys):
    folder = save(random_model("qwen3_5_text"), tmp_path)
    words = ["doctor", str(folder), "--port=0", "--dtype=float32", "--kv-cache-memory-bytes=16M"]
    assert main([*words, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    planned = plan_of(start(folder, kv_cache_memory_bytes=16 << 20))
    assert report["state_slots"] == planned.cache.num_slots
    assert report["max_num_seqs"] == planned.limits.max_sequences == report["state_slots"] // 3
    assert report["state_bytes_per_rank"] >= report["state_slots"] * 2 * 6 * 12 * 20 * 4
    assert 15 << 20 < report["state_bytes_per_rank"] + report["kv_cache_bytes_per_rank"] <= 16 << 20
    assert any("--max-num-seqs" in notice for notice in report["notices"])

    assert main(words) == 0
    assert f"of recurrent state, in {report['state_slots']} slots" in capsys.readouterr().out

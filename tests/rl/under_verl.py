"""What `test_verl.py` runs within its namespace: verl's own classes, around a trainer's stand-in.

verl's training engines need a GPU. So the workers are verl's, with a plain model in place of their
FSDP engine, and with `torch.cpu` in place of `torch.cuda`.
"""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

import hydra
import ray
import torch
from safetensors.torch import load_file
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.distributed import initialize_global_process_group_ray
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.llm_server import LLMServerManager

RANKS = 2
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "logprobs": True, "seed": 3}


class Trainer(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self):
        torch.cuda.synchronize = torch.cpu.synchronize
        torch.cuda.mem_get_info = lambda: (0, 0)
        initialize_global_process_group_ray(backend="cpu:gloo")
        rollout = omega_conf_to_dataclass(self.config.rollout)
        model = omega_conf_to_dataclass(self.config.model)
        self.rollout = get_rollout_class(rollout.name, rollout.mode)(rollout, model, None)
        self.layered_summon = self.peft_merge = self.base_sync_done = False

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train_to(self, folder):
        def gathered():
            for pair in load_file(Path(folder, "model.safetensors")).items():
                torch.distributed.barrier()  # as in FSDP, a rank that skips one holds up the rest
                yield pair

        engine = SimpleNamespace(is_param_offload_enabled=False)
        engine.get_per_tensor_param = lambda **_: (gathered(), None)
        self.actor = SimpleNamespace(engine=engine)


def configure(folder):
    overrides = {
        "model.path": folder,
        "rollout.name": "stoker",
        "rollout.tensor_model_parallel_size": RANKS,
        "rollout.response_length": 6,
        "rollout.max_num_seqs": 8,
        "rollout.max_num_batched_tokens": 64,
        "rollout.ignore_eos": True,
    }
    words = [f"actor_rollout_ref.{name}={value}" for name, value in overrides.items()]
    words.append("+actor_rollout_ref.rollout.engine_kwargs.stoker={threads:1}")
    with hydra.initialize_config_module("verl.trainer.config", version_base="1.3"):
        return hydra.compose("ppo_trainer", words)


def fields(output):
    steps = output.extra_fields["global_steps"]
    return output.model_dump(include={"token_ids", "log_probs", "stop_reason"}) | {"steps": steps}


async def cycle(config, workers, folders, prompt):
    servers = await LLMServerManager.create(config=config, worker_group=workers)
    transfer = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    manager = CheckpointEngineManager(transfer, workers, servers.get_replicas())
    client, seen = servers.get_client(), {"steps": []}

    def generate(**more):
        return client.generate("id", prompt_ids=prompt, sampling_params=SAMPLING | more)

    for step, folder in enumerate(folders):
        await manager.sleep_replicas()
        workers.train_to(folder)
        await manager.update_weights(global_steps=step)
        seen["steps"].append(fields(await generate()))

    body = json.dumps({"prompt": prompt, "max_tokens": 1}).encode()
    url = f"http://{servers.get_addresses()[0]}/v1/completions"
    request = Request(url, body, {"Content-Type": "application/json"})
    seen["http"] = json.load(build_opener(ProxyHandler({})).open(request))["weight_version"]

    await manager.abort_replicas(reject_request=True)
    seen["rejected"] = fields(await generate())
    await manager.release_kv_cache_replicas()
    await manager.resume_kv_cache_replicas()
    await manager.resume_generation_replicas()
    seen["resumed"] = fields(await generate())
    return seen


def main(prompt, *folders):
    interfaces = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True)
    assert [line.split()[0] for line in interfaces.splitlines()] == ["lo"], "not isolated"
    config = configure(folders[0])
    ray.init(
        num_cpus=RANKS + 1,
        include_dashboard=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    trainer = RayClassWithInitArgs(ray.remote(Trainer), config.actor_rollout_ref, "actor_rollout")
    workers = RayWorkerGroup(RayResourcePool([RANKS], False, max_colocate_count=1), trainer)
    workers.init_model()
    seen = asyncio.run(cycle(config, workers, folders, json.loads(prompt)))
    print(f"seen: {json.dumps(seen)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

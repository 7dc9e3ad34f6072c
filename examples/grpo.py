"""GRPO in plain PyTorch, with stoker for the rollouts: SmolLM2-135M learns to write in digits.

pip install torch transformers matplotlib
python examples/grpo.py
"""

import argparse
import random
import time

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from stoker import LLM, SamplingParams

PROMPTS = ["The answer is", "It happened in", "My street is", "The ship had", "We left at"]
PROMPTS_PER_STEP, GROUP_SIZE, NEW_TOKENS = 2, 8, 8
CLIP = 0.2


def reward(text):
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def group_loss(policy, group, rewards):
    """The clipped objective, over the samples of one prompt."""
    new = torch.tensor([sample.token_ids for sample in group.outputs])
    old = [
        [at[token].logprob for at, token in zip(sample.logprobs, sample.token_ids, strict=True)]
        for sample in group.outputs
    ]
    prompt = torch.tensor(group.prompt_token_ids).expand(len(new), -1)
    logits = policy(torch.cat([prompt, new[:, :-1]], 1), logits_to_keep=NEW_TOKENS).logits
    ratio = (logits.log_softmax(-1).gather(-1, new[..., None])[..., 0] - torch.tensor(old)).exp()
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


def plot(means, path):
    figure = Figure(figsize=(5, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(means, marker=".")
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.03))
    axes.xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--plot", default="reward.png")
    args = parser.parse_args()

    random.seed(0)
    torch.set_num_threads(args.threads)
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-4, weight_decay=0, fused=True)
    # In bfloat16, rounding would hide the first few steps from the rollouts.
    llm = LLM(args.model, dtype="float32", logprobs_mode="processed_logprobs", threads=args.threads)
    params = SamplingParams(n=GROUP_SIZE, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)

    means, began = [], time.monotonic()
    for step in range(args.steps):
        groups = llm.generate(random.sample(PROMPTS, PROMPTS_PER_STEP), params, use_tqdm=False)
        llm.sleep(level=2)  # the trainer gets the memory

        rewards = torch.tensor([[reward(each.text) for each in group.outputs] for group in groups])
        for group, own in zip(groups, rewards, strict=True):
            (group_loss(policy, group, own) / len(groups)).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        llm.update_weights(policy.named_parameters(), version=step + 1)
        llm.wake_up()

        means.append(rewards.mean().item())
        sample, seconds = groups[0].prompt + groups[0].outputs[0].text, time.monotonic() - began
        print(f"step {step:2}  {seconds:4.0f} s  reward {means[-1]:.2f}  {sample!r}", flush=True)
    plot(means, args.plot)


if __name__ == "__main__":
    main()

"""Group rollouts on a Python tool env, with a small language model writing the code.

Each task is set up once and forked, so a group's episodes start from one state, files included.
Their advantages are what GRPO trains on. Needs: pip install torch transformers
"""

import argparse
import asyncio
import contextlib
import io
import random
import statistics
from pathlib import Path

import envloom

TASKS = {"sum": sum, "largest": max, "smallest": min, "count": len}
MOST_TURNS = 2


class PythonTool:
    """Runs the agent's Python. Printing the task's answer wins the episode."""

    def reset(self, *, seed=None, options=None):
        draw = random.Random(seed)
        numbers = [draw.randrange(100) for _ in range(20)]
        Path("numbers.txt").write_text("\n".join(map(str, numbers)))
        word = draw.choice(list(TASKS))
        self.answer, self.names, self.turns = TASKS[word](numbers), {"numbers": numbers}, 0
        return (
            "The Python list `numbers` exists already, and is also in numbers.txt. "
            f"Write one line of Python that prints the {word} of its items."
        ), {}

    def step(self, action):
        with contextlib.redirect_stdout(printed := io.StringIO()):
            try:
                exec(action, dict(self.names))
            except Exception as error:  # a hang, a crash or exit() is left to envloom
                print(repr(error))
        output, self.turns = printed.getvalue().strip()[:200], self.turns + 1
        won = output == str(self.answer)
        return f"That printed: {output}", float(won), won, self.turns >= MOST_TURNS, {}


class LanguageModel:
    """Answers in one batch all the episodes that are waiting, while the others run their code."""

    def __init__(self, name):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(name).float()
        self.waiting, self.turn = [], asyncio.Lock()

    async def __call__(self, chat):
        self.waiting.append((chat, answer := asyncio.Future()))
        await asyncio.sleep(0)  # so that the rest of its group can join the batch
        async with self.turn:
            if not answer.done():
                (chats, answers), self.waiting = zip(*self.waiting, strict=True), []
                codes = await asyncio.to_thread(self.generate, list(chats))
                for each, code in zip(answers, codes, strict=True):
                    each.set_result(code)
        return answer.result()

    def generate(self, chats):
        tokenizer, opening = self.tokenizer, "print("
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        prompts = [f"{prompt}```python\n{opening}" for prompt in prompts]
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        tokens = self.model.generate(**inputs, max_new_tokens=12, do_sample=True, temperature=1.0)
        new = tokens[:, inputs.input_ids.shape[1] :]
        texts = tokenizer.batch_decode(new, skip_special_tokens=True)
        return [opening + text.partition("\n")[0] for text in texts]


async def play(env, task, policy):
    """Returns an episode's reward and its last action."""
    chat = [{"role": "user", "content": task}]
    async with env:
        while True:
            code = await policy(chat)
            obs, reward, terminated, truncated, _ = await env.step(code)
            if terminated or truncated:
                return reward, code
            chat += [{"role": "assistant", "content": code}, {"role": "user", "content": obs}]


async def play_group(pool, policy, seed, size):
    async with await pool.open() as env:
        task, _ = await env.reset(seed=seed)
        branches = await env.fork(size)
    return await asyncio.gather(*(play(branch, task, policy) for branch in branches))


async def play_groups(policy, seeds, size, step_timeout=5):
    options = {"step_timeout": step_timeout, "memory_cap": "300MB", "fault_reward": -1}
    async with envloom.make_async(PythonTool, workdir=True, **options) as pool:
        groups = await asyncio.gather(*(play_group(pool, policy, seed, size) for seed in seeds))
        return groups, pool.panics()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--size", type=int, default=8, help="episodes in a group")
    args = parser.parse_args()
    policy = LanguageModel(args.model)
    groups, panics = asyncio.run(play_groups(policy, range(args.groups), args.size))
    for seed, group in enumerate(groups):
        mean = statistics.mean(reward for reward, _ in group)
        print(f"task {seed}: mean reward {mean:.2f}")
        for reward, code in group:
            print(f"  advantage {reward - mean:+.2f}  {code!r}")
    print(f"{len(panics)} faults were contained")


if __name__ == "__main__":
    main()

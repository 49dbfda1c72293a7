import itertools
import runpy

from tests.support import ROOT


async def test_group_rollouts_score_each_branch_by_itself():
    example = runpy.run_path(str(ROOT / "examples" / "group_rollouts.py"))
    words = {"sum": "sum", "largest": "max", "smallest": "min", "count": "len"}
    read = "print({}([int(x) for x in open('numbers.txt')]))"
    scripts = itertools.cycle(["import os; os.remove('numbers.txt'); exit()", read, "print('no')"])

    async def policy(chat):
        name = next(name for word, name in words.items() if f"the {word} of" in chat[0]["content"])
        return chat[1]["content"] if len(chat) > 1 else next(scripts).format(name)

    groups, panics = await example["play_groups"](policy, range(2), 3, step_timeout=60)
    assert [sorted(reward for reward, _ in group) for group in groups] == [[-1, 0, 1]] * 2
    assert [panic.message[:10] for panic in panics] == ["SystemExit"] * 2

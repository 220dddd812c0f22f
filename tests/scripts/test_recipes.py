"""The shell scripts, but for setup.sh, which test_setup.py covers."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from programs import program
from tiny import ROOT
from transformers import AutoConfig

import train_sft


@pytest.fixture
def clone(tmp_path):
    """The scripts, in a folder where a test can stand in for the programs that they call."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for file in ROOT.glob("requirements*.txt"):
        shutil.copy(file, tmp_path)
    return tmp_path


def with_programs(folder, **variables):
    return runs.environment(PATH=f"{folder / 'bin'}:{os.environ['PATH']}", **variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("quickstart.sh --lora-rank 2", dict(env="calculator", lr=3e-4)),
        (
            "recipes/gsm8k_grpo.sh",
            dict(prompts_per_step=1024, mini_batch_prompts=256, group_size=5, lr=1e-6, kl_coef=1e-3),
        ),
        ("recipes/gsm8k_ppo.sh", dict(advantage="gae", prompts_per_step=256, mini_batch_prompts=64, critic_lr=1e-5)),
        ("recipes/qwen3_tools.sh kept", dict(chat_template="qwen3_with_thinking", retokenize=False)),
        ("recipes/qwen3_tools.sh dropped", dict(chat_template="qwen3_without_thinking", retokenize=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_recipes_flags_parse_and_run_at_tiny_size(command, expected, clone, tiny_model):
    program(clone / "scripts" / "setup.sh", "")
    for launcher in ("python", "torchrun"):
        program(clone / ".venv" / "bin" / launcher, r"printf '%s\n' " + '"$@"')
    words = subprocess.check_output(f"scripts/{command}".split(), cwd=clone, text=True).splitlines()
    flags = words[words.index(str(clone / "train_grpo.py")) + 1 :]
    assert expected.items() <= vars(runs.train_grpo.parse(flags)).items()
    data = runs.write_jsonl(clone / "rows.jsonl", [{"question": "?", "answer": 1, "a": 2, "b": 3}])
    tiny = ["--data", data, "--eval-data", data, "--mini-batch-prompts", 1, "--steps", 1, "--eval-every", 1]
    assert runs.call(runs.train_grpo.main, [*flags, *runs.flags(tiny_model(), clone / "run", *tiny, env=None)]) == 0
    assert runs.metrics(clone / "run")[1]["policy/logprob_gap"] < 1e-4


@pytest.mark.slow
def test_the_two_by_two_runs_at_tiny_size(clone, tiny_model, monkeypatch):
    for name in ("envs", "verbatim", "episode.py"):
        (clone / name).symlink_to(ROOT / name)
    program(clone / "scripts" / "setup.sh", "")
    program(clone / ".venv" / "bin" / "python", f'[[ $1 == *demos.py ]] && exec {sys.executable} "$1"\necho "${{@:2}}"')
    monkeypatch.chdir(clone)
    printed = subprocess.check_output(["scripts/recipes/two_by_two.sh", *runs.SMALL], text=True)
    warm, *cells = map(str.split, printed.splitlines())
    assert runs.call(train_sft.main, [*warm, "--model", tiny_model(), "--steps", 1, "--dtype", "float32"]) == 0
    assert [runs.call(runs.train_grpo.main, flags) for flags in cells] == [0] * 4
    parsed = [runs.train_grpo.parse(flags) for flags in cells]
    assert len({(args.chat_template, args.retokenize) for args in parsed}) == 4
    assert all(runs.metrics(Path(args.out))[-1]["policy/logprob_gap"] < 1e-4 for args in parsed)


@pytest.mark.parametrize(
    "command",
    ["quickstart.sh", "test.sh", "reward_pool.sh model", "slurm.sh --out run"]
    + [f"recipes/{name}" for name in ("gsm8k_grpo.sh", "gsm8k_ppo.sh", "qwen3_tools.sh kept", "two_by_two.sh")],
)
def test_what_a_script_starts_finds_the_venvs_programs(command, clone):
    program(clone / "scripts" / "setup.sh", "")
    for name in ("ninja", "ruff", "mypy", "scontrol"):
        program(clone / ".venv" / "bin" / name, "")
    for name in ("python", "torchrun", "pytest", "srun"):
        program(clone / ".venv" / "bin" / name, "command -v ninja >>found")
    job = dict(SLURM_JOB_NODELIST="a", SLURM_JOB_NUM_NODES="1", SLURM_JOB_ID="7")
    subprocess.run(f"scripts/{command}".split(), cwd=clone, env=runs.environment(**job))
    assert set((clone / "found").read_text().split()) == {str(clone / ".venv" / "bin" / "ninja")}


QWEN2 = dict(model_type="qwen2", num_key_value_heads=2, tie_word_embeddings=True)
QWEN3 = dict(model_type="qwen3", num_key_value_heads=8, head_dim=128)
SHAPES = {
    "Qwen/Qwen2.5-0.5B-Instruct": (QWEN2, 24, 896, 4864, 14),
    "Qwen/Qwen2.5-1.5B-Instruct": (QWEN2, 28, 1536, 8960, 12),
    "Qwen/Qwen3-0.6B": (QWEN3 | dict(tie_word_embeddings=True), 28, 1024, 3072, 16),
    "Qwen/Qwen3-8B": (QWEN3, 36, 4096, 12288, 32),
}


def assert_fits(flags, gpus, folder):
    family, *sizes = SHAPES[runs.train_grpo.parse(flags).model]
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    AutoConfig.for_model(**family, **dict(zip(names, sizes, strict=True))).save_pretrained(folder)
    assert runs.call(runs.train_grpo.main, [*flags, "--model", folder, "--plan", f"{gpus}x80"]) == 0


@pytest.mark.parametrize(
    ("command", "gpus"),
    [("gsm8k_grpo.sh", ""), ("gsm8k_grpo.sh", "1"), ("gsm8k_ppo.sh", ""), ("qwen3_tools.sh kept", "")],
)
def test_a_recipe_fits_the_h100s_that_it_names(command, gpus, clone):
    program(clone / ".venv" / "bin" / "torchrun", r"printf '%s\n' " + '"$@"')
    environment = runs.environment(GPUS=gpus)
    printed = subprocess.check_output(f"scripts/recipes/{command}".split(), cwd=clone, env=environment, text=True)
    _, _, rank_count, _, *flags = printed.splitlines()
    assert_fits(flags, rank_count, clone / "model")


def test_the_slurm_scripts_example_fits_a_node_of_eight_h100s(tmp_path):
    (flags,) = re.findall(r"sbatch .* scripts/slurm.sh (.*)", (ROOT / "scripts" / "slurm.sh").read_text())
    assert_fits(flags.split(), 8, tmp_path)


@pytest.mark.slow
def test_the_slurm_script_saves_and_then_requeues_at_the_time_limit(clone, tiny_model):
    """Real torchrun and trainer. Two lines of shell stand in for Slurm."""
    program(clone / "bin" / "srun", 'while [[ $1 == --* ]]; do shift; done\nexec "$@"')
    program(
        clone / "bin" / "scontrol",
        'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$*" run/checkpoints/* >requeued; fi',
    )
    program(
        clone / ".venv" / "bin" / "torchrun",
        f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
    )
    (clone / "train_grpo.py").symlink_to(ROOT / "train_grpo.py")
    job = dict(SLURM_JOB_NODELIST="a", SLURM_JOB_NUM_NODES="1", SLURM_JOB_ID="7", GPUS="1", PORT=str(runs.free_port()))
    command = ["scripts/slurm.sh", *runs.flags(tiny_model(), "run", "--steps", 9999, "--save-every", 0)]
    process = subprocess.Popen(command, cwd=clone, env=with_programs(clone, **job), stdout=subprocess.PIPE, text=True)
    next(line for line in process.stdout if line.startswith("step"))
    process.send_signal(signal.SIGUSR1)
    runs.finish(process)
    assert (
        clone / "requeued"
    ).read_text() == f"requeue 7 run/checkpoints/step-{len(runs.metrics(clone / 'run')):06d}\n"

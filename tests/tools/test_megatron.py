"""`import-megatron`: what it reads, what it writes, what it refuses, and training in place of pretrain_gpt.py."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import LOOPBACK, SHARED, contents, free_port, metrics, progress, saved_steps, write_megatron

from tokenmill import InputError
from tokenmill.common import schema
from tokenmill.common.yaml_files import flatten
from tokenmill.tools.megatron.command import read_command
from tokenmill.tools.megatron.importer import import_flags
from tokenmill.train.distributed.launcher import torchrun_command
from tokenmill.train.recipe_files import load_recipe

LEAST = (
    "--num-layers 4 --hidden-size 96 --num-attention-heads 4 --seq-length 16 --micro-batch-size 2 "
    "--global-batch-size 8 --lr 1e-2 --train-iters 6 --data-path corpus --save run"
)
SIZED = ["model.vocab_size=128"]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def originals():
    if not (SHARED / "data" / "megatron-args").is_dir():
        pytest.skip("the original runs' arguments are not beside this checkout")
    return SHARED / "data" / "megatron-args"


@pytest.fixture
def importing(command):
    def call(flags="", *options):
        return command("import-megatron", "--output", "r.yaml", "--set", *SIZED, *options, "--", *words(flags))

    return call


def words(flags=""):
    return shlex.split(f"{LEAST} {flags}")


def settings(flags="", overrides=SIZED):
    return flatten(schema.to_plain(import_flags(words(flags), overrides).recipe))


def test_viking_is_the_import_of_its_arguments(originals, command):
    file = originals / "viking-7b.txt"
    status, _, error = command("import-megatron", "--output", "v.yaml", file)
    assert status == 2
    assert "vocab.json" in error
    assert "--set model.vocab_size=" in error
    assert not os.listdir()
    status, printed, _ = command("import-megatron", "--output", "v.yaml", "--set", "model.vocab_size=131072", file)
    assert status == 0
    assert load_recipe("v.yaml") == load_recipe("viking-7b")
    listed = [line[13:].split()[0] for line in printed.splitlines() if line.startswith(("mapped", "not needed"))]
    assert sorted(listed) == sorted(word for word in file.read_text().split() if word.startswith("--"))


def test_the_retro_recipes_are_the_import_of_their_arguments(originals, command):
    file, size = originals / "retro.txt", "model.vocab_size=50304"
    status, printed, _ = command("import-megatron", "--output", "r.yaml", "--set", size, file)
    assert status == 0
    assert "94.2 epochs" in printed
    assert "742,187 of the steps (99.0%)" in printed
    assert load_recipe("r.yaml") == load_recipe("retro", ["budget.steps=750000"])
    plain = [word for word in read_command(file) if word != "--retro-add-retriever"]
    baseline, shipped = import_flags(plain, [size, "output=checkpoints/retro-gpt"]).recipe, load_recipe("retro-gpt")
    assert replace(baseline, budget=shipped.budget) == shipped
    assert shipped.budget == load_recipe("retro").budget
    assert baseline.budget.tokens == shipped.budget.steps * 256 * 2048 == 2_037_248 * 2048


def test_vikings_size_and_length(command):
    planned = json.loads(command("plan", "viking-7b", "--devices", 512, "--json")[1])
    assert (planned["parameters"], planned["steps"], len(planned["sources"])) == (7_550_013_440, 476_837, 10)


def test_absent_flags_take_megatrons_defaults():
    model = {"hidden_dropout": 0.1, "attention_dropout": 0.1, "embedding_dropout": 0.1, "tie_word_embeddings": True}
    model |= {"position_embedding_type": "learned", "norm_type": "layernorm", "rms_norm_eps": 1e-5, "mlp_bias": True}
    model |= {"depth_scaled_init": True, "initializer_range": 0.02, "intermediate_size": 384, "gated_mlp": False}
    expected = {"model": model, "optimizer": {"betas": [0.9, 0.999], "weight_decay": 0.01, "clip": 1, "eps": 1e-8}}
    expected |= {"seed": 1234, "precision": "fp32", "data": {"split": "969,30,1", "max_epochs": None}}
    expected |= {"schedule": {"name": "linear", "warmup_steps": 0, "min_lr_ratio": 0}, "log": {"every_steps": 100}}
    assert flatten(expected).items() <= settings().items()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--swiglu --hidden-size=4096", {"model.intermediate_size": 10880, "model.hidden_act": "silu"}),
        ("--disable-bias-linear --add-qkv-bias", {"model.attention_bias": True, "model.attention_output_bias": False}),
        ("--no-bias-gelu-fusion", {"model.hidden_act": "gelu"}),
        ("--squared-relu", {"model.hidden_act": "relu2"}),
        ("--no-position-embedding", {"model.position_embedding_type": "none"}),
        ("--group-query-attention --num-query-groups 2", {"model.num_key_value_heads": 2}),
        ("--num-query-groups 2", {"model.num_key_value_heads": None}),
        ("--layernorm-epsilon 1e-6 --seed 1 --seed=0", {"model.rms_norm_eps": 1e-6, "seed": 0}),
        ("--position-embedding-type rope --use-rope-scaling", {"model.rope_parameters.rope_type": "llama3"}),
        ("--split 90, 9, 1 --eod-mask-loss", {"data.split": "90,9,1", "data.mask_borders": True}),
        ("--reset-attention-mask --reset-position-ids", {"data.isolate_documents": True}),
        ("--data-path 3 a 1 b", {"data.train.0.weight": 3, "data.train.1.weight": 1}),
        ("--data-path /a /b", {"data.train.1.path": "/b", "data.train.1.weight": None}),
        ("--rampup-batch-size 2 2 30", {"batch.ramp.start": 2, "batch.ramp.increment": 2, "batch.ramp.tokens": 480}),
        ("--step-batch-size-schedule '0:2 1K:5 2K:8' --micro-batch-size 1", {"batch.ramp.increment": 3}),
        ("--save-interval 50", {"checkpoint.every_steps": 50, "checkpoint.keep_every_steps": 50}),
        ("--exit-duration-in-mins 9", {"checkpoint.pause_after_minutes": 9, "budget.minutes": None}),
        ("--decoupled-lr 3e-2 --untie-embeddings-and-output-weights", {"optimizer.lr_scale.head": 3}),
        ("--lr-decay-tokens 640 --lr-warmup-tokens 64", {"schedule.decay_steps": 5, "schedule.warmup_steps": 0.5}),
        ("--eval-iters 0", {"validation.every_steps": None}),
        ("--recompute-granularity full", {"activation_checkpointing": True}),
        ("--use-distributed-optimizer", {"engine": "fsdp2"}),
        ("--deepspeed --zero-stage 2 --cpu-optimizer", {"engine": "zero2", "offload": "optimizer"}),
        ("--deepspeed --zero-stage 1 --tensor-model-parallel-size 2", {"engine": "fsdp2", "parallel.tensor": 2}),
    ],
)
def test_flags_become_keys(flags, expected):
    found = settings(flags)
    assert {key: found.get(key) for key in expected} == expected


def test_a_llama_in_todays_flags_imports(tokenizer_folder, command):
    flags = f"""--use-mcore-models --group-query-attention --num-query-groups 2 --kv-channels 32 --swiglu --bf16
        --position-embedding-type rope --rotary-base 1000000 --rotary-percent 1.0 --normalization RMSNorm
        --attention-backend fused --apply-layernorm-1p --untie-embeddings-and-output-weights --disable-bias-linear
        --grad-reduce-in-bf16 --cross-entropy-loss-fusion --calculate-per-token-loss --manual-gc --sequence-parallel
        --context-parallel-size 1 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model {tokenizer_folder} "--split '99,1,0'" --profile
        --no-mmap-bin-files --log-throughput --ckpt-format torch_dist --ffn-hidden-size 128 --wandb-project x"""
    status, printed, _ = command("import-megatron", "--output", "r.yaml", "--", *words(flags))
    assert status == 0
    assert "unsupported  --wandb-project" in printed
    assert load_recipe("r.yaml").data.split == "99,1,0"
    layer = 96 * (128 + 64 + 64 + 128) + 3 * 96 * 128 + 2 * 96
    assert json.loads(command("plan", "r.yaml", "--json")[1])["parameters"] == 2 * 512 * 96 + 4 * layer + 96


@pytest.mark.parametrize(("tensor", "rows"), [(1, 50304), (2, 50432), (8, 51200)])
def test_the_vocabulary_is_padded_from_its_files(tmp_path, tensor, rows):
    (tmp_path / "v.json").write_text(json.dumps({f"t{number}": number for number in range(50257)}))
    (tmp_path / "m.txt").write_text("#version: 0.2\n")
    flags = f"--vocab-file v.json --merge-file m.txt --num-attention-heads 8 --tensor-model-parallel-size {tensor}"
    assert settings(flags, [])["model.vocab_size"] == rows


def test_deepspeeds_config_decides(tmp_path):
    config = {"train_batch_size": 8, "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}
    config |= {"gradient_clipping": 0.5, "bf16": {"enabled": True}, "curriculum_learning": {"enabled": False, "a": 1}}
    flags, file = "--deepspeed --deepspeed_config=ds.json --zero-stage 1", tmp_path / "ds.json"
    file.write_text(json.dumps(config), "utf-8-sig")
    expected = {"engine": "zero3", "offload": "all", "optimizer.clip": 0.5, "precision": "bf16"}
    assert expected.items() <= settings(flags).items()
    for change in ({"curriculum_learning": {"enabled": True}}, {"train_batch_size": 4}, {"scheduler": {"type": "a"}}):
        file.write_text(json.dumps(config | change))
        with pytest.raises(InputError, match=next(iter(change))):
            settings(flags)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--num-experts 8 --optimizer sgd", "--optimizer sgd"),
        ("--hiden-dropout 0", "nearest is --hidden-dropout"),
        ("--lr-decay-style inverse-square-root", "inverse-square-root"),
        ("--lr-decay-style WSD --lr-wsd-decay-iters 2", "--lr-wsd-decay-style linear"),
        ("--lr-warmup-samples 8", "--lr-warmup-iters"),
        ("--lr-warmup-init 1e-5", "--lr-warmup-init"),
        ("--decoupled-lr 2e-2 --min-lr 1e-3 --decoupled-min-lr 5e-3", "--decoupled-min-lr 0.002"),
        ("--reset-attention-mask", "--reset-position-ids"),
        ("--qk-layernorm", "RMSNorm"),
        ("--step-batch-size-schedule '0:2 1K:4 9K:8'", "equal steps"),
        ("--deepspeed_config absent.json", "not at hand"),
        ("--train-samples 80", "one of --train-iters"),
        ("--fp16 --bf16", "Keep one"),
        ("--swiglu false", "takes no value"),
        ("--hidden-size 9.5", "whole number"),
        ("--lr", "no value"),
        ("--finetune --load absent", "init_from"),
    ],
)
def test_what_would_change_the_mathematics_is_an_error(importing, flags, named):
    status, _, error = importing(flags)
    assert status == 2
    assert named in error
    assert not os.listdir()


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{LEAST}  \r\n\r\n",
        "torchrun --nnodes 2 \\\n  pretrain_gpt.py \\ \n" + LEAST.replace(" --", " \\\r\n\t--") + " 2>&1 | tee $LOG\n",
        f"\x1b[1;32mpretrain_gpt.py {LEAST}\x1b[0m\n",
        "# the first try\n" + LEAST.replace(" --", "  # why\n--"),
        f"it's 9:00\n+ ARGS='--num-layers 2'\n 0: pretrain_gpt.py {LEAST}\n 0: ----- arguments -----\n  lr .... 0.01\n",
        f'pretrain_gpt.py --num-layers 2\nsrun --label sh -c "python -u pretrain_gpt.py {LEAST}"\nEND',
    ],
)
def test_the_command_is_found_in_a_file(tmp_path, text):
    (tmp_path / "job.log").write_bytes(text.encode())
    assert read_command(tmp_path / "job.log") == words()


@given(st.text(" ab'\"$é=*\\", min_size=1))
def test_a_quoted_path_stays_text(tmp_path_factory, name):
    file = tmp_path_factory.getbasetemp() / "quoted.txt"
    file.write_text(f"pretrain_gpt.py {LEAST} --save {shlex.quote(name + 'x')} --bf16", "utf-8")
    assert import_flags(read_command(file), SIZED).values["output"] == name + "x"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("loss 2.0", "no line"),
        (f"{LEAST} --seed $SEED", r"\$SEED"),
        (f"{LEAST} --data-path 0.5 a\n0.5 b\n", "line 2 holds arguments"),
        (f"A=( {LEAST} )\nB=( --swiglu )", "line 2 holds arguments"),
        (f'{LEAST}\n"--swiglu"', "line 2 holds arguments"),
        (f"{LEAST} \N{EN DASH}swiglu", "two hyphens"),
    ],
)
def test_a_file_without_a_whole_command_is_refused(tmp_path, text, named):
    (tmp_path / "job.sh").write_text(text)
    with pytest.raises(InputError, match=named):
        read_command(tmp_path / "job.sh")


@pytest.mark.parametrize("entry", ["latest_checkpointed_iteration.txt", "iter_0001000", "global_step50"])
def test_megatrons_checkpoints_are_never_passed_over(importing, tmp_path, entry):
    (tmp_path / "old [1]" / entry).mkdir(parents=True)
    for flags, options in (("--load 'old [1]'", []), ("--save 'old [1]'", ["--set", "init_from=model"])):
        status, _, error = importing(flags, "--train", *options)
        assert status == 2
        assert "init_from" in error
        assert os.listdir() == ["old [1]"]
    assert importing("--load 'old [1]'", "--set", "init_from=model")[0] == 0


def test_only_an_unedited_import_of_the_same_run_is_replaced(importing, tmp_path):
    file = tmp_path / "r.yaml"
    assert importing("--tensorboard-dir job1")[0] == 0
    assert "already holds" in importing("--tensorboard-dir job2")[1]
    assert "Changed: log.every_steps" in importing("--log-interval 3")[1]
    assert load_recipe(file).log.every_steps == 3
    assert importing("--save another")[0] == 2
    file.write_text(edited := file.read_text() + "compile: false\n")
    status, _, error = importing("--log-interval 3", "--train")
    assert status == 2
    assert "compile" in error
    assert importing("--log-interval 3", "--set", "compile=false")[0] == 0
    assert file.read_text() == edited
    file.write_text("notes")
    assert importing()[0] == 2
    assert file.read_text() == "notes"


def test_an_import_loads_no_torch():
    arguments = ["-X", "importtime", "-m", "tokenmill.cli", "import-megatron", "--output", "r.yaml", "--set", *SIZED]
    done = subprocess.run([sys.executable, *arguments, "--", *words()], capture_output=True, text=True)
    assert done.returncode == 0
    assert " torch\n" not in done.stderr


@pytest.mark.slow
def test_it_stands_in_for_pretrain_gpt_under_torchrun_and_srun(tmp_path, command):
    """Two ranks of torchrun start the run, two tasks with Slurm's variables finish it, and one process agrees."""
    write_megatron(tmp_path / "corpus", list(np.random.default_rng(0).integers(0, 60, (100, 30))))
    flags = words(
        "--tokenizer-type NullTokenizer --vocab-size 60 --hidden-dropout 0 --attention-dropout 0 --split 9,1 "
        "--load run --save-interval 1 --log-interval 1 --eval-iters 1 --exit-interval 3"
    )
    options = ["import-megatron", "--output", "r.yaml", "--set", "log.trackers=[]", "--train"]
    module, env = ["-m", "tokenmill.cli", *options, "--", *flags], os.environ | LOOPBACK
    printed = subprocess.check_output([*torchrun_command(2), *module], env=env, text=True, timeout=300)
    assert printed.count("Wrote r.yaml") == 1
    assert (progress("run")["status"], progress("run")["step"]) == ("paused", 3)
    written = (tmp_path / "r.yaml").stat().st_mtime_ns

    env |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port())}
    ranks = [env | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS_PER_NODE": "2"} for rank in "01"]
    tasks = [subprocess.Popen([sys.executable, *module], env=variables) for variables in ranks]
    try:
        assert [task.wait(300) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    assert (progress("run")["status"], progress("run")["world_size"]) == ("finished", 2)
    assert saved_steps("run") == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "r.yaml").stat().st_mtime_ns == written
    before = contents(tmp_path / "run")
    assert command(*options, "--", *flags)[0] == 0
    assert contents(tmp_path / "run") == before

    assert command("train", "r.yaml", "output=alone", "checkpoint=null")[0] == 0
    assert metrics("run", "loss") == pytest.approx(metrics("alone", "loss"), rel=1e-4)
    assert settings("--load run --save branch")["resume_from"] == str(tmp_path / "run")
    assert settings("--load run --save tuned --finetune")["init_from"] == str(tmp_path / "run")
    both = settings("--pretrained-checkpoint alone --load run --save later")
    assert both["resume_from"] == str(tmp_path / "run")
    assert not both.get("init_from")

"""Exports are what the frameworks' own savers write, and their own loaders open them."""

import argparse
import copy
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import export_models
import lightning.pytorch as pl
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from export_models import TOKENS, gpt2, llama, lora, mixtral, take_step
from lightning import Fabric
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM
from transformers import core_model_loading as conversions

import waypost
from command_support import command, report
from waypost.lightning import WaypostCheckpoint
from waypost.transformers import Trainer

SECRET = "hf_" + "a1B2" * 9
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def make_tokenizer(words=21, **options):
    vocabulary = {f"word{number}": number for number in range(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "word0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="word0", **options
    )


def train(model, folder="run", steps=1, listed=None, **others):
    with waypost.Run(
        folder, {"model": model if listed is None else listed, **others}, every_steps=1
    ) as run:
        for _ in range(steps):
            take_step(model)
            run.advance()
    return run


def assert_equal(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name


def contents(folder):
    found = {}
    for path in Path(folder).rglob("*"):
        name = str(path.relative_to(folder))
        if path.suffix == ".safetensors":
            found[name] = {k: (v.dtype, v.shape, v.tolist()) for k, v in load_file(path).items()}
        elif path.suffix == ".json":
            found[name] = json.loads(path.read_text())
            if isinstance(found[name].get("target_modules"), list):
                found[name]["target_modules"].sort()
    return found


def assert_exports_as_saved(model, run="run", *options):
    command("export", run, "out", *options)
    model.save_pretrained("expected")
    assert contents("out") == contents("expected")


def assert_opens_as(folder, model):
    opened, keys = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(keys.values())
    assert_equal(opened.state_dict(), model.state_dict())


def assert_same_outputs(a, b):
    assert torch.equal(a.eval()(input_ids=TOKENS).logits, b.eval()(input_ids=TOKENS).logits)


def stored_base():
    llama().save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base")


def refusal(*words, status=3):
    before = sorted(Path().rglob("*"))
    said = command("export", *words, status=status).stderr
    assert sorted(Path().rglob("*")) == before
    return said


def follow_advice(said, model):
    exec(re.search(r"waypost\.load_into\(.*?\)", said)[0], {"waypost": waypost}, {"model": model})


def assert_no_file_holds(text, *folders):
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        for spelling in text, text.encode().hex():
            assert spelling.encode() not in path.read_bytes(), path


@pytest.mark.parametrize("make", [gpt2, llama, mixtral, lambda: mixtral().bfloat16()])
def test_a_full_model_is_what_save_pretrained_writes(make):
    model = make()
    model.generation_config.max_new_tokens = 7
    train(model)
    assert_exports_as_saved(model)
    assert_opens_as("out", model)
    waypost.export("run", "shards", shard_size="1KB")
    assert len(list(Path("shards").glob("*.safetensors"))) > 2
    assert_opens_as("shards", model)


def test_a_weight_that_training_unties_is_exported():
    model = llama()
    with waypost.Run("run", {"model": model}, every_steps=1) as run:
        run.advance()
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() + 1)
        run.advance()
    command("export", "run", "out")
    assert_opens_as("out", model)


def test_experts_go_back_to_the_names_that_they_were_loaded_from():
    mixtral().save_pretrained("base")
    model = AutoModelForCausalLM.from_pretrained("base")
    train(model, listed=torch.compile(model))
    assert_exports_as_saved(model)
    assert load_file("out/model.safetensors").keys() - model.state_dict().keys()


def test_joined_transposed_and_interleaved_tensors_export_in_bounded_memory():
    with torch.device("meta"):
        model = llama(hidden_size=2048, intermediate_size=4200, vocab_size=35_000, head_dim=2)
    model.to_empty(device="cpu").tie_weights()
    for number, weight in enumerate(model.parameters()):
        torch.arange(number, number + weight.numel(), out=weight.data.view(torch.int32).view(-1))
    model._weight_conversions = [
        conversions.WeightConverter(source, targets, operations)
        for source, targets, operations in [
            ("mlp.both", ["mlp.gate_proj", "mlp.up_proj"], [conversions.Chunk(dim=1)]),
            ("mlp.turned", "mlp.down_proj", [conversions.Transpose()]),
            ("attn.mixed", "attn.q_proj", [conversions.Interleave(dim=1)]),
        ]
    ]
    with waypost.Run("run", {"model": model}, background=False) as run:
        run.save()
    # A child starts with its parent's peak, so a small process stands between.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", measure, "waypost", "export", "run", "o"]
    )
    assert int(output.split()[-1]) * 1024 < 256 * 2**20 < model.lm_head.weight.nbytes
    expected = conversions.revert_weight_conversion(model, model.state_dict())
    del expected["lm_head.weight"]
    assert len(expected.keys() - model.state_dict().keys()) == 3
    assert_equal(load_file("o/model.safetensors"), expected)
    shutil.rmtree("run")
    shutil.rmtree("o")


def test_sharded_checkpoints_of_killed_ranks_export_whole(tmp_path):
    subprocess.run([sys.executable, export_models.__file__, tmp_path], check=True)
    for name in "experts", "tied", "adapter":
        command("export", name, f"{name}-out")
        assert contents(f"{name}-out") == contents(f"{name}-0")


def resized():
    base = stored_base()
    base.resize_token_embeddings(25, mean_resizing=False)
    return lora(base)


def with_second_adapter():
    model = lora(stored_base())
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    model.add_adapter("second", config)
    return model


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(stored_base(), config)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lora(stored_base()),
        lambda: lora(stored_base(), modules_to_save=["lm_head", "norm"], use_dora=True),
        lambda: lora(stored_base(), target_modules=["embed_tokens", "q_proj"], task_type=None),
        lambda: lora(stored_base(), trainable_token_indices=[1, 2]),
        resized,
        with_second_adapter,
        prompt_tuned,
    ],
)
def test_an_adapter_is_what_peft_writes(make):
    model = make()
    train(model, steps=2)
    assert_exports_as_saved(model)
    base = AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(model.config.vocab_size, mean_resizing=False)
    assert_same_outputs(peft.PeftModel.from_pretrained(base, "out"), model)


@pytest.mark.parametrize("wrapped", [True, False])
def test_a_lone_named_adapter_opens_with_what_else_was_trained(wrapped):
    model, config = stored_base(), peft.LoraConfig(target_modules=["q_proj"])
    if wrapped:
        model = peft.get_peft_model(model, config, adapter_name="mine")
    else:
        model.add_adapter(config, "mine")
    next(p for name, p in model.named_parameters() if "layernorm" in name).requires_grad_()
    train(model, steps=2)
    command("export", "run", "out")
    base = AutoModelForCausalLM.from_pretrained("base")
    assert_same_outputs(peft.PeftModel.from_pretrained(base, "out"), model)


@pytest.mark.parametrize(
    "words", [["out", "--shard-size", "1GB"], ["model.safetensors"], ["adapter_model.safetensors"]]
)
def test_convert_refuses_what_would_load_with_new_weights(words):
    model = lora(llama())
    train(model)
    said = command("convert", "run", *words, "--subtree", "model", status=3).stderr
    assert "waypost export" in said and not Path(words[0]).exists()
    command("convert", "run", "state.safetensors", "--subtree", "model")
    assert_equal(load_file("state.safetensors"), model.state_dict())


def test_a_trainers_best_step_exports_with_its_tokenizer_and_no_secret():
    scores, weights = iter([0.2, 0.9, 0.5]), []

    def score(_):
        weights.append(copy.deepcopy(model))
        return {"score": next(scores)}

    model, tokenizer = gpt2(), make_tokenizer(use_auth_token=SECRET, chat_template="{{ 1 }}")
    rows = [{"input_ids": [i, i + 1], "labels": [i, i + 1]} for i in range(8)]
    arguments = transformers.TrainingArguments(
        "job",
        max_steps=3,
        save_steps=1,
        eval_steps=1,
        eval_strategy="steps",
        metric_for_best_model="score",
        learning_rate=0.01,
        hub_token=SECRET,
        run_name=f"https://me:{SECRET}@host/a",
    )
    data = {"train_dataset": rows, "eval_dataset": rows}
    Trainer(model, arguments, processing_class=tokenizer, compute_metrics=score, **data).train()
    assert "step 2" in report("export", "job", "best", "--best")["summary"]
    assert_opens_as("best", weights[1])
    waypost.export("job", "first", step=1)
    assert_opens_as("first", weights[0])
    opened = transformers.AutoTokenizer.from_pretrained("best")
    assert opened("word3 word9").input_ids == [3, 9]
    assert (opened.pad_token, opened.chat_template) == ("word0", "{{ 1 }}")
    assert contents("best")["training_args.json"]["learning_rate"] == 0.01
    assert_no_file_holds(SECRET, "job", "best")


def test_a_large_tokenizer_is_written_once_and_again_when_it_changes(monkeypatch):
    model, tokenizer, calls = gpt2(), make_tokenizer(60_000), []
    save = type(tokenizer).save_pretrained
    monkeypatch.setattr(type(tokenizer), "save_pretrained", lambda *a: calls.append(save(*a)))
    train(model)  # listing the tokenizer later is no mismatch
    last = train(model, steps=3, tokenizer=tokenizer).checkpoints()[-1]
    assert len(calls) == 1
    assert last.new_bytes < 100_000 < 1_000_000 < last.size_bytes
    assert (last.path / "manifest.json").stat().st_size < 100_000
    with waypost.Run("run", {"model": model, "tokenizer": tokenizer}) as run:
        tokenizer.add_tokens(["novel"])
        model.config.use_cache = False
        run.save()
    command("export", "run", "out")
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == 60_001
    assert contents("out")["config.json"]["use_cache"] is False


def test_only_an_export_meets_the_recipes(monkeypatch):
    model = gpt2()
    twin = copy.deepcopy(model)
    torch.manual_seed(0)
    train(model)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("waypost.recipes.Recipes.capture", lambda *_: [])
        torch.manual_seed(0)
        train(twin, "old")
    command("diff", "run", "old", "--skip", "__rng__/python", "--skip", "__rng__/numpy")
    assert list(waypost.load("run")) == ["model"]
    assert list(waypost.open("run")) == list(waypost.open("old"))
    command("convert", "run", "all.safetensors")
    assert "__export__" not in command("show", "run").stdout + str(load_file("all.safetensors"))

    fresh = gpt2()
    follow_advice(refusal("old", "out"), fresh)
    assert_equal(fresh.state_dict(), twin.state_dict())
    assert train(fresh, "old").restored.step == 1
    assert_exports_as_saved(fresh, "old")


def test_a_run_exports_after_a_rollback_that_keeps_an_entry():
    model = gpt2()
    train(model, extra=torch.ones(3))
    first = copy.deepcopy(model)
    train(model, extra=torch.ones(3))
    command("rollback", "run", "--to", 1, "--keep", "extra")
    assert list(waypost.load("run")) == ["model", "extra"]
    assert_exports_as_saved(first)


def test_a_run_exports_from_a_url():
    model = mixtral()
    with waypost.Run(
        "run", {"model": model}, mirror="memory://export/run", keep_best="loss"
    ) as run:
        run.advance(loss=1.0)
    waypost.export("memory://export/run", "out", best=True)
    assert_opens_as("out", model)


def test_one_of_several_models_must_be_chosen():
    student, teacher = gpt2(), llama()
    train(student, others=[torch.nn.ModuleDict({"body": teacher, "head": torch.nn.Linear(2, 2)})])
    said = refusal("run", "out", status=2)
    assert re.findall(r"--entry (\S+):", said) == ["model", "others/0/body"]
    assert_exports_as_saved(teacher, "run", "--entry", "others/0/body")
    assert "--entry model" in refusal("run", "new", "--entry", "nothing", status=2)


def test_wrappers_that_rename_keys_make_no_difference():
    model = lora(stored_base(), modules_to_save=["input_layernorm"], init_lora_weights=False)
    model.save_pretrained("expected")
    layers = model.get_base_model().model.layers
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]))
    with waypost.Run("run", {"model": Fabric(accelerator="cpu", devices=1).setup(model)}) as run:
        run.save()
    command("export", "run", "out")
    assert contents("out") == contents("expected")


def test_a_model_whose_holder_saves_only_a_part_is_refused():
    holder = torch.nn.ModuleDict({"body": gpt2()})
    holder.register_state_dict_post_hook(
        lambda _, state, *rest: state.__delitem__("body.transformer.ln_f.bias")
    )
    train(holder["body"], listed=holder)
    assert "transformer.ln_f.bias is not in the state_dict" in refusal("run", "out")


@pytest.mark.parametrize(
    ("member", "value"),
    [
        ("files", {"../outside": b"x"}),
        ("weights", {"a": b'["w",[3],"lm_head.weight"]\n'}),
        ("weights", {"a": b'["w",[1],"gone"]\n'}),
        ("weights", {"a": b'["w",[1],{"join":["lm_head.weight"],"rounds":0}]\n'}),
        (
            "weights",
            {"a": b'["w",[2],{"view":"lm_head.weight","offset":1,"shape":[2],"strides":[167]}]\n'},
        ),
    ],
)
def test_a_malformed_recipe_is_refused(member, value, monkeypatch):
    capture = waypost.recipes.Recipes.capture
    monkeypatch.setattr(
        waypost.recipes.Recipes, "capture", lambda *a: [capture(*a)[0] | {member: value}]
    )
    train(gpt2())
    with pytest.raises(waypost.Error):
        waypost.export("run", "out")
    assert list(Path().iterdir()) == [Path("run")]


def test_a_head_beside_the_model_is_not_dropped_unasked():
    body = gpt2()
    train(body, listed=torch.nn.ModuleDict({"body": body, "head": torch.nn.Linear(2, 2)}))
    assert "--entry model/body: GPT2LMHeadModel, as a folder, without head.weight" in refusal(
        "run", "out", status=2
    )


def quantised():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = llama()
    quantize_(model.model.layers, Int8WeightOnlyConfig())
    return model


def with_prompt_encoder():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(llama(), config)


@pytest.mark.parametrize(
    ("make", "why"), [(quantised, "quantised"), (with_prompt_encoder, "encoder")]
)
def test_what_cannot_be_exported_rightly_is_saved_and_refused(make, why):
    model, fresh = make(), make()
    with waypost.Run("run", {"model": model}) as run:
        run.save()
    said = refusal("run", "out")
    assert why in said
    follow_advice(said, fresh)
    assert_same_outputs(fresh, model)


def test_nothing_is_overwritten_and_a_failure_leaves_nothing():
    model = gpt2()
    run = train(model)
    Path("taken").mkdir()
    Path("taken/config.json").write_text("mine")
    assert "Choose another name" in refusal("run", "taken")
    assert "Choose another name" in refusal("run", "taken/config.json")
    assert "keep_best" in refusal("run", "out", "--best")
    assert "LightningModule" in refusal("run", "out.ckpt", status=2)
    Path("empty/.export.0.unfinished.files").mkdir(parents=True)  # as a kill leaves it
    Path("empty/.export.0.unfinished.files/config.json").write_text("half")
    command("export", Path("run").absolute(), ".", cwd="empty")
    assert not list(Path("empty").glob(".*"))
    assert_opens_as("empty", model)
    data = next(run.checkpoints()[-1].path.glob("data-*"))
    stored = model.transformer.wpe.weight.detach().numpy().tobytes()
    data.write_bytes(data.read_bytes().replace(stored, bytes(len(stored))))
    assert "wpe.weight is damaged" in refusal("run", "out", status=1)


class Regressor(pl.LightningModule):
    def __init__(self, width, scales, hub_token=None, options=None, activation=torch.nn.ReLU):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(6, width), torch.nn.BatchNorm1d(width))
        self.head = torch.compile(torch.nn.Linear(width, 1).bfloat16())
        self.tied = self.net[0]
        self.extra = {
            "labels": ("é", b"\xff\0", -(2**40), 0.1, None, {True}),
            "t": torch.ones(0, 2),
        }

    def training_step(self, batch):
        return self.net(batch.float()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = self.extra

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["extra"]


class Tuner(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.tokenizer = model, make_tokenizer()

    def training_step(self, batch):
        return self.model(input_ids=batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, *callbacks, epochs=3):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        max_epochs=epochs, callbacks=[WaypostCheckpoint("run"), *callbacks], **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(TOKENS, batch_size=2))
    return trainer


def test_a_lightning_module_opens_with_its_hyperparameters_and_hooks():
    module = Regressor(3, torch.tensor([0.5, 2.0]), "a plain secret", {"api_key": "a plain secret"})
    fit(module).save_checkpoint("expected.ckpt", weights_only=True)
    assert "lack hub_token, options.api_key." in command("export", "run", "out/model.ckpt").stderr
    assert_no_file_holds("a plain secret", "run", "out")
    with torch.serialization.safe_globals([torch.nn.ReLU]):
        opened = Regressor.load_from_checkpoint("out/model.ckpt", weights_only=True)
        got, expected = (
            torch.load(name, mmap=True) for name in ("out/model.ckpt", "expected.ckpt")
        )
    assert_equal(opened.state_dict(), module.state_dict())
    assert torch.equal(opened.hparams.scales, module.hparams.scales)
    assert opened.loaded["labels"] == module.extra["labels"]
    assert got.keys() == expected.keys() - {"loops"} and got["global_step"] == 3
    assert got["state_dict"]._metadata["net.1"] == expected["state_dict"]._metadata["net.1"]
    assert "already exists" in refusal("run", "out/model.ckpt")


def test_only_hyperparameters_that_training_changed_come_from_the_checkpoint():
    class Counting(Regressor):
        def on_train_batch_end(self, *_):
            self.hparams.scales += 1
            self.hparams.steps = self.hparams.get("steps", 0) + 1

    fit(Counting(3, torch.zeros(2), "a plain secret", options=0.1))
    again = Counting(3, torch.zeros(2), "a plain secret too", options=0.2)
    fit(again, epochs=5)
    got = again.hparams
    assert (got.steps, got.scales.tolist()) == (5, [5, 5])
    assert (got.hub_token, got.options) == ("a plain secret too", 0.2)
    assert_no_file_holds("a plain secret", "run")


def test_hyperparameters_come_back_unchanged_with_weights_only():
    scales = [
        torch.tensor(3.0),
        torch.tensor([3]),
        torch.ones(0, 2),
        torch.arange(6).view(2, 3).T.bfloat16(),
        torch.ones(70_000, dtype=torch.bool),
    ]
    name = "someone/sk-roberta-base-finetuned-v2"
    fit(Regressor(3, scales, options=[name, "sk-proj-" + "a1B2" * 9], activation=None), epochs=1)
    command("export", "run", "out.ckpt")
    got = Regressor.load_from_checkpoint("out.ckpt", weights_only=True).hparams
    assert_equal(dict(enumerate(got.scales)), dict(enumerate(scales)))
    assert got.options == [name, None]


def test_objects_among_the_hyperparameters_come_back_without_their_secrets():
    options = argparse.Namespace(depth=2, password="a plain secret", path=Path("a"))
    config = transformers.GPT2Config(n_layer=3, hf_token="a plain secret")
    fit(Regressor(3, [np.float32(2), config], options=options, activation=torch.nn.GELU))
    command("export", "run", "out/model")
    assert_no_file_holds("a plain secret", "run", "out")
    got = Regressor.load_from_checkpoint("out/model", weights_only=False).hparams
    assert got.options == argparse.Namespace(depth=2, password=None, path=Path("a"))
    assert (got.scales[0], got.scales[1].n_layer, got.activation) == (2, 3, torch.nn.GELU)


def test_a_model_inside_lightning_exports_both_ways_with_its_average():
    module = Tuner(gpt2())
    fit(module, pl.callbacks.WeightAveraging())
    command("export", "run", "out")
    assert_opens_as("out", module.model)
    assert not torch.equal(
        waypost.load("run")["model"]["model.lm_head.weight"], module.model.lm_head.weight
    )
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == 21
    assert_no_file_holds("_hparams_initial", "run")  # which has a copy of the model
    assert "lack model" in command("export", "run", "out.ckpt").stderr
    opened = Tuner.load_from_checkpoint("out.ckpt", model=gpt2())
    assert_equal(opened.state_dict(), module.state_dict())

"""A Trainer job on a corner of DistilGPT2: one layer, two heads and the commonest tokens."""

import copy
import hashlib
import os
import signal
import socket
import time

import torch
import torch._dynamo  # optimizers import it on first use, which each job would pay for
import transformers
from accelerate import DistributedType, ParallelismConfig, PartialState
from accelerate.state import AcceleratorState

import waypost.transformers

VOCABULARY = 3000


def cut_down(name):
    whole = transformers.AutoModelForCausalLM.from_pretrained(name)
    config = copy.deepcopy(whole.config)
    config.update(
        {"n_layer": 1, "n_head": 2, "n_embd": 128, "n_positions": 16, "vocab_size": VOCABULARY}
    )
    config.update({"bos_token_id": 0, "eos_token_id": 0})
    small, weights = type(whole)(config), whole.state_dict()
    corners = {
        key: weights[key][tuple(map(slice, value.shape))]
        for key, value in small.state_dict().items()
    }
    small.load_state_dict(corners)
    return small


torch.set_num_threads(1)  # a thread pool would not survive the fork
PRETRAINED = cut_down("distilbert/distilgpt2")


class Texts(torch.utils.data.Dataset):
    """The first token is the sample's index, and the others are drawn anew each time."""

    def __init__(self, size, record=None):
        self.size, self.record, self.vocabulary = size, record, VOCABULARY

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        if self.record:
            self.record("loaded", index)
        tokens = torch.cat([torch.tensor([index]), torch.randint(self.vocabulary, (7,))])
        return {"input_ids": tokens, "labels": tokens, "unused": "text"}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Texts(20)[index] for index in range(20))


def masking_collator():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.mask_token = tokenizer.pad_token = "!"
    return transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=0.5, random_replace_prob=0, seed=3
    )


def make_data(kind, record):
    if kind == "fixed":
        return list(Texts(20))
    return Stream() if kind == "stream" else Texts(20, record)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(VOCABULARY, 2)

    def forward(self, input_ids, labels):
        return {"loss": torch.dropout(self.table(input_ids), 0.5, self.training).square().mean()}


def digest(model):
    tensors = [getattr(each, "full_tensor", each.detach)() for each in model.state_dict().values()]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()


class Recording:
    """Goes before a Trainer class. It tells of each batch, and dies in the one that it is told."""

    kill_after = terminate_in = None

    def samples_of(self, inputs):
        samples = inputs["input_ids"][:, 0]
        return (self.accelerator.gather(samples) if self.args.world_size > 1 else samples).tolist()

    def training_step(self, model, inputs, *args):
        loss = super().training_step(model, inputs, *args)
        step, rate = self.state.global_step, self.optimizer.param_groups[0]["lr"]
        self.record("batch", step, self.samples_of(inputs), rate, loss.item())
        if step == self.kill_after:
            self.run.wait()
            self.accelerator.wait_for_everyone()
            os.killpg(0, signal.SIGKILL)
        if step + 1 == self.terminate_in:
            os.killpg(0, signal.SIGTERM)
        return loss

    def evaluate(self, *args, **named):
        metrics = super().evaluate(*args, **named)
        self.record("validation", self.state.global_step, metrics["eval_loss"])
        return metrics


class Stock(Recording, transformers.Trainer):
    pass


class Trainer(waypost.transformers.WaypostMixin, Stock):
    pass


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        dataset = self.train_dataset
        return torch.utils.data.DataLoader(dataset, 4, shuffle=True, collate_fn=self.collate)

    def collate(self, samples):
        tokens = torch.stack([sample["input_ids"] for sample in samples])
        return {"input_ids": tokens, "labels": tokens}


class OwnBatches(OwnLoader):
    """Its loader is no DataLoader."""

    def get_train_dataloader(trainer):
        class Batches:
            def __len__(self):
                return 5

            def __iter__(self):
                for indices in torch.randperm(20).view(5, 4).tolist():
                    yield trainer.collate([trainer.train_dataset[index] for index in indices])

        return Batches()


class LosesABatch(Trainer):
    def get_batch_samples(self, batches, *args):
        if self.state.global_step == 2:
            next(batches)
        return super().get_batch_samples(batches, *args)


class StartsTheEpochAgain(Trainer):
    """Like a release that reads its place from the checkpoint in another way."""

    def _run_epoch(self, **named):
        return super()._run_epoch(**named | {"steps_trained_in_current_epoch": 0})


class Callback(transformers.TrainerCallback):
    def __init__(self, record):
        self.record = record


class EpochEnds(Callback):
    def on_epoch_end(self, args, state, control, **_):
        self.record("epoch end", state.global_step, torch.rand(()).item())


class ShortEpochs(Callback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 3 == 0


class Pauses(Callback):
    def on_step_begin(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == 6


class SkipsAStep(Callback):
    def on_step_end(self, args, state, control, **_):
        state.global_step += state.global_step == 2


class SetsUp(Callback):
    """Changes the weights, the rate and what is frozen, as training or an epoch begins."""

    def on_train_begin(self, args, state, control, model, train_dataloader, **_):
        next(iter(train_dataloader))
        model.transformer.wpe.requires_grad_(False)
        model.transformer.ln_f.bias.data.normal_()

    def on_epoch_begin(self, args, state, control, model, optimizer, **_):
        model.transformer.wpe.requires_grad_(state.epoch >= 1)
        model.transformer.ln_f.weight.data.mul_(0.9)
        optimizer.param_groups[0]["weight_decay"] += 0.1
        self.trainer.train_dataset.vocabulary = int(100 * (state.epoch + 1 + torch.rand(())))


class Averages(Callback):
    """Keeps state of its own, sets some of it up late, and changes the data."""

    def __init__(self, record):
        super().__init__(record)
        self.epochs = []

    def on_train_begin(self, args, state, control, model, **_):
        self.process, self.steps = os.getpid(), 0
        self.state, self.last_step, self.last_time = state, state.global_step, time.time()
        self.average = copy.deepcopy(model.transformer.ln_f)

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs.append(state.epoch)
        self.is_first_step = True

    def on_step_end(self, args, state, control, model, **_):
        assert self.process == os.getpid()
        self.steps += 1 + self.is_first_step
        self.last_step, self.last_time = state.global_step, time.time()
        self.is_first_step = False
        self.trainer.train_dataset.vocabulary -= 100
        self.average.weight.data.lerp_(model.transformer.ln_f.weight.data, 0.5)

    def on_epoch_end(self, args, state, control, **_):
        self.record("epoch end", self.epochs, self.steps, digest(self.average))


NOISE = torch.Generator().manual_seed(0)


class DrawsFromAGlobal(Callback):
    def on_epoch_end(self, args, state, control, **_):
        self.record("epoch end", torch.rand((), generator=NOISE).item())


class Saved(Callback):
    def on_save(self, args, state, control, **_):
        self.record("saved", state.global_step, self.trainer.run.checkpoints()[-1].step)
        torch.rand(())


class StopsAtASave(Callback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = True


class Weights(Callback):
    def on_train_begin(self, args, state, control, model, **_):
        self.record("weights at", state.global_step, digest(model))

    on_evaluate = on_train_begin


def make_model(kind, folder):
    if kind == "plain":
        return Plain()
    if kind == "lora":
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
        return peft.get_peft_model(PRETRAINED, config)
    if kind == "no dropout":
        for module in PRETRAINED.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    if kind in ("fsdp_size", "tp_size"):
        ParallelismConfig._validate_accelerator = lambda *_: None  # it would refuse a CPU
        folder = folder / f"llama-{os.environ['RANK']}"
        tiny_llama(VOCABULARY).save_pretrained(folder)
        config = transformers.distributed.DistributedConfig(**{kind: int(os.environ["WORLD_SIZE"])})
        return transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=config)
    return PRETRAINED


def tiny_llama(vocabulary):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_hidden_layers=1, attention_dropout=0.1, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def allow_fsdp_without_a_gpu():
    """Left alone, accelerate turns FSDP into DDP on a CPU, and says nothing."""
    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **named):
        start(state, *args, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin:
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = start_with_fsdp


def start_ranks(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    rank = next((rank for rank in range(1, count) if os.fork() == 0), 0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    return rank


def join_ranks(args):
    if args.process_index == 0:
        assert all(os.wait()[1] == 0 for _ in range(1, args.world_size))


def train_folds(folder, folds):
    rows = list(Texts(8))
    for fold in folds:
        args = transformers.TrainingArguments(str(folder), max_steps=1, use_cpu=True)
        waypost.transformers.Trainer(Plain(), args, train_dataset=rows[fold::2]).train()


def job(
    folder,
    record,
    run=None,
    model="gpt2",
    data="indexed",
    trainer="Trainer",
    callbacks=(),
    patience=None,
    kill_after=None,
    terminate_in=None,
    resume_from=None,
    ranks=2,
    **options,
):
    if "folds" in options:
        return train_folds(folder, options["folds"])
    if "ddp_backend" in options and start_ranks(ranks):
        record = lambda *_: None  # noqa: E731
    if options.get("fsdp"):
        allow_fsdp_without_a_gpu()
    transformers.set_seed(0)
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "warmup_steps": 2,
        "eval_strategy": "epoch",
        "logging_steps": 1,
        "save_strategy": "no",
        "metric_for_best_model": "distance",
        "greater_is_better": False,
        "use_cpu": True,
    }
    run = {"every_steps": 1, "keep_last": 1} if run is None else run
    if run.get("shared") is False:
        run = run | {"directory": folder / f"node-{os.environ['RANK']}"}
    callbacks = [globals()[name](record) for name in ("EpochEnds", *callbacks)]
    trainer = globals()[trainer](
        model=make_model(model, folder),
        args=transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=make_data(data, record),
        eval_dataset=Texts(4),
        compute_metrics=lambda _: {"distance": abs(trainer.state.global_step - 10)},
        callbacks=callbacks,
        **{} if trainer == "Stock" else {"waypost": run},
    )
    for callback in callbacks:
        callback.trainer = trainer
    if data == "masked":
        trainer.data_collator = masking_collator()
    if patience:
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    if model == "split":
        trainer.model._tp_size = 2
    if model == "deepspeed":  # which is not installed
        trainer.is_deepspeed_enabled = True
    if model == "plain":
        trainer.compute_metrics, trainer.args.metric_for_best_model = None, None
    trainer.record, trainer.kill_after, trainer.terminate_in = record, kill_after, terminate_in
    trainer.train(resume_from)
    record("weights", digest(trainer.model))
    record("types", sorted({type(each).__name__ for each in trainer.model.parameters()}))
    record("best", trainer.state.best_model_checkpoint)
    kept = ("step", "epoch", "loss", "eval_loss")
    record("log", [[line.get(name) for name in kept] for line in trainer.state.log_history])
    join_ranks(trainer.args)

"""A Trainer job on a corner of DistilGPT2: one layer, two heads and the commonest tokens."""

import copy
import hashlib
import os
import signal
import socket

import peft
import torch
import torch._dynamo  # optimizers import it on first use, which each job would pay for
import transformers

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
        self.size, self.record = size, record

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        if self.record:
            self.record("loaded", index)
        tokens = torch.cat([torch.tensor([index]), torch.randint(VOCABULARY, (7,))])
        return {"input_ids": tokens, "labels": tokens, "unused": "text"}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Texts(20)[index] for index in range(20))


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(VOCABULARY, 2)

    def forward(self, input_ids, labels):
        return {"loss": torch.dropout(self.table(input_ids), 0.5, self.training).square().mean()}


class Recording(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        loss = super().training_step(model, inputs, *args)
        samples, rate = inputs["input_ids"][:, 0].tolist(), self.optimizer.param_groups[0]["lr"]
        if self.args.world_size > 1:
            samples = self.accelerator.gather(torch.tensor(samples)).tolist()
        self.record("batch", self.state.global_step, samples, rate, loss.item())
        if self.run.step == self.kill_after:
            self.run.wait()
            self.accelerator.wait_for_everyone()
            os.killpg(0, signal.SIGKILL)
        if self.state.global_step + 1 == self.terminate_in:
            os.killpg(0, signal.SIGTERM)
        return loss

    def evaluate(self, *args, **named):
        metrics = super().evaluate(*args, **named)
        self.record("validation", self.state.global_step, metrics["eval_loss"])
        return metrics


class Trainer(waypost.transformers.WaypostMixin, Recording):
    pass


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return Recording.get_train_dataloader(self)


class EpochEnds(transformers.TrainerCallback):
    def __init__(self, record):
        self.record = record

    def on_epoch_end(self, args, state, control, **_):
        self.record("epoch end", state.global_step, torch.rand(()).item())


def make_model(kind):
    if kind == "plain":
        return Plain()
    if kind == "lora":
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
        return peft.get_peft_model(PRETRAINED, config)
    return PRETRAINED


def start_ranks(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    rank = next((rank for rank in range(1, count) if os.fork() == 0), 0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    return rank


def job(
    folder,
    record,
    run=None,
    model="gpt2",
    data="indexed",
    patience=None,
    kill_after=None,
    terminate_in=None,
    resume_from=None,
    ranks=2,
    **options,
):
    if "ddp_backend" in options and start_ranks(ranks):
        record = lambda *_: None  # noqa: E731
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
    trainer = (OwnLoader if data == "own" else Trainer)(
        model=make_model(model),
        args=transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=Stream() if data == "stream" else Texts(20, record),
        eval_dataset=Texts(4),
        compute_metrics=lambda _: {"distance": abs(trainer.state.global_step - 10)},
        callbacks=[EpochEnds(record)],
        waypost={"every_steps": 1, "keep_last": 1} if run is None else run,
    )
    if patience:
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    if model == "split":
        trainer.model._tp_size = 2
    if model == "plain":
        trainer.compute_metrics, trainer.args.metric_for_best_model = None, None
    trainer.record, trainer.kill_after, trainer.terminate_in = record, kill_after, terminate_in
    trainer.train(resume_from)
    weights = b"".join(value.numpy().tobytes() for value in trainer.model.state_dict().values())
    record("weights", hashlib.sha256(weights).hexdigest())
    record("log", [(line["step"], line.get("loss")) for line in trainer.state.log_history])
    if "ddp_backend" in options and trainer.is_world_process_zero():
        assert all(os.wait()[1] == 0 for _ in range(1, ranks))

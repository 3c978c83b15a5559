"""TRL's trainers on a tiny Llama whose words are numbers."""

import runpy
import sys

import datasets
import peft
import tokenizers
import transformers
import trl
from transformers_jobs import Recording, digest, join_ranks, start_ranks, tiny_llama

from waypost.transformers import WaypostMixin

TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}
ROWS = {
    "sft": [{"text": f"{i} {i + 1} {i + 2} {i % 7}"} for i in range(24)],
    "dpo": [{"prompt": f"{i}", "chosen": f" {i + 1}", "rejected": f" {i + 2}"} for i in range(24)],
    "grpo": [{"prompt": f"{i} {i + 1}"} for i in range(4)],
}


class RecordingLosses(Recording):
    def samples_of(self, inputs):
        return None


def make_tokenizer():
    words = {word: index for index, word in enumerate(["<eos>", "<pad>", *map(str, range(30))])}
    raw = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token="<eos>", pad_token="<pad>"
    )


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def run_example(record, kill_after, example):
    base = type("SFTTrainer", (RecordingLosses, trl.SFTTrainer), {})
    base.record, base.kill_after = staticmethod(record), kill_after
    trl.SFTTrainer, sys.argv = base, example
    runpy.run_path(example[0], run_name="__main__")


def job(folder, record, kind=None, run=None, lora=False, stream=False, kill_after=None, **options):
    if "example" in options:
        return run_example(record, kill_after, options["example"])
    transformers.set_seed(0)
    tiny_llama(32).save_pretrained(folder / "base")
    if "ddp_backend" in options and start_ranks(2):
        record = lambda *_: None  # noqa: E731
    base, config = TRAINERS[kind]
    rows = datasets.Dataset.from_list(ROWS[kind])
    defaults = {"max_steps": 10, "learning_rate": 1e-2, "per_device_train_batch_size": 4}
    defaults |= {"logging_steps": 4, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    if kind == "grpo":
        defaults |= {"num_generations": 4, "max_completion_length": 4}
    trainer = type("Trainer", (WaypostMixin, RecordingLosses, base), {})(
        model=str(folder / "base"),
        args=config(str(folder), **defaults | options),
        processing_class=make_tokenizer(),
        train_dataset=rows.to_iterable_dataset(2).shuffle(0, buffer_size=9) if stream else rows,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1) if lora else None,
        waypost={"every_steps": 1, "keep_last": 1} if run is None else run,
        **{"reward_funcs": reward} if kind == "grpo" else {},
    )
    trainer.record, trainer.kill_after = record, kill_after
    trainer.train()
    record("weights", digest(trainer.model))
    kept = ("loss", "num_tokens", "reward", "rewards/margins", "mean_token_accuracy")
    record("log", [[line.get(name) for name in kept] for line in trainer.state.log_history])
    return join_ranks(trainer.args)

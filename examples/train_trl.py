"""A LoRA fine-tune through TRL on a shuffled stream. Kill it and run it again: it goes on exactly.

python examples/train_trl.py runs/sums
"""

import argparse

import datasets
import peft
import transformers
import trl

from waypost.transformers import WaypostMixin


class SFTTrainer(WaypostMixin, trl.SFTTrainer):  # type: ignore[misc]
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-steps", type=int, default=20)
    arguments = parser.parse_args()

    transformers.set_seed(0)
    sums = [{"text": f"{a} plus {b} makes {a + b}."} for a in range(20) for b in range(20)]
    stream = datasets.Dataset.from_list(sums).to_iterable_dataset(num_shards=4)

    trainer = SFTTrainer(
        model=arguments.model,
        args=trl.SFTConfig(
            arguments.directory,
            max_steps=arguments.steps,
            learning_rate=1e-3,
            save_steps=arguments.save_steps,
            save_total_limit=3,
            bf16=False,
        ),
        train_dataset=stream.shuffle(seed=0, buffer_size=100),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

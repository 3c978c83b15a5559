"""A LoRA fine-tune that can be killed at any time. Run it again, and it goes on exactly.

python examples/train_transformers.py runs/sums
waypost ls runs/sums/waypost    # only the first checkpoint has to write the base weights
"""

import argparse

import peft
import transformers

from waypost.transformers import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    sums = [tokenizer(f"{a} plus {b} makes {a + b}.") for a in range(20) for b in range(20)]

    trainer = Trainer(
        model=peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)),
        args=transformers.TrainingArguments(
            arguments.directory,
            max_steps=arguments.steps,
            learning_rate=1e-3,
            logging_steps=10,
            save_steps=20,
            save_total_limit=3,
        ),
        train_dataset=sums,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

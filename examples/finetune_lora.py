"""Fine-tunes a language model with LoRA, while one replica is killed and replaced.

multiworld run --replicas 3 examples/finetune_lora.py --kill-after 20 [--text book.txt]

It needs the extra [transformers], and peft. The default text is Python's language reference.
Apart from the kill, it differs from a stock script only in the name of the trainer.
"""

import argparse
import os
import signal
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from multiworld.integrations.transformers import ElasticTrainer

HELD_OUT = 24  # Paragraphs for evaluation.


class Kill(TrainerCallback):
    """Kills the replica that began the run as rank 0, which is the one that logs and saves."""

    def __init__(self, step: int | None) -> None:
        self.step, self.is_victim = step, False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_victim = state.is_world_process_zero and state.global_step == 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_victim and state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a file with blank lines between paragraphs")
    parser.add_argument("--output", default="lora-output")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=2, help="per replica")
    parser.add_argument("--max-length", type=int, default=64, help="of a paragraph, in tokens")
    parser.add_argument("--kill-after", type=int, metavar="STEP")
    options = parser.parse_args()

    text = options.text.read_text() if options.text else "\n\n".join(topics.values())
    blocks = (" ".join(each.split()) for each in text.split("\n\n"))
    paragraphs = list(dict.fromkeys(each for each in blocks if len(each) >= 80))
    if len(paragraphs) < 2 * HELD_OUT:
        parser.error(f"the text needs {2 * HELD_OUT} paragraphs of at least 80 characters")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(paragraphs, truncation=True, max_length=options.max_length)["input_ids"]
    samples = [{"input_ids": each} for each in tokens]
    stride = len(samples) // HELD_OUT

    set_seed(0)  # For the adapters' first weights.
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = ElasticTrainer(
        model=get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32)),
        args=TrainingArguments(
            options.output,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            per_device_eval_batch_size=options.batch_size,
            learning_rate=2e-3,
            logging_steps=0.1,
            eval_strategy="steps",
            eval_steps=0.5,
            eval_on_start=True,
            save_strategy="no",
            disable_tqdm=True,
        ),
        train_dataset=[each for index, each in enumerate(samples) if index % stride],
        eval_dataset=samples[::stride],
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[Kill(options.kill_after)],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

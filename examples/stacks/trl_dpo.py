"""Teach a model, with TRL's DPOTrainer, to prefer a text's real continuation to another passage."""

import datasets
import trl
from common import has_checkpoint, parse_options, passages, training_arguments

options = parse_options(__doc__)
text = [f"{passage} " for passage in passages(words=12)]
pairs = {"prompt": text[:-2], "chosen": text[1:-1], "rejected": text[2:]}
trainer = trl.DPOTrainer(
    options.model,
    args=trl.DPOConfig(**training_arguments(options)),
    train_dataset=datasets.Dataset.from_dict(pairs),
)
trainer.train(resume_from_checkpoint=has_checkpoint(options))
trainer.save_model(options.output / "final")

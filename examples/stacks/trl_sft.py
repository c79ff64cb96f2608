"""Fine-tune with TRL's SFTTrainer. Run it again with more --steps to resume."""

import datasets
import trl
from common import has_checkpoint, parse_options, passages, training_arguments

options = parse_options(__doc__)
trainer = trl.SFTTrainer(
    options.model,
    trl.SFTConfig(**training_arguments(options)),
    train_dataset=datasets.Dataset.from_dict({"text": passages()}),
)
trainer.train(resume_from_checkpoint=has_checkpoint(options))
trainer.save_model(options.output / "final")

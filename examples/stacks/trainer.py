"""Fine-tune with transformers' own Trainer. Run it again with more --steps to resume."""

import transformers
from common import has_checkpoint, parse_options, passages, training_arguments

options = parse_options(__doc__)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
rows = [tokenizer(passage)["input_ids"][:16] for passage in passages()]
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(**training_arguments(options)),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
trainer.train(resume_from_checkpoint=has_checkpoint(options))
model.save_pretrained(options.output / "final")

"""Fine-tune with Lightning. Run it again with more --steps to resume."""

import lightning
import torch
import transformers
from common import parse_options, passages


class LanguageModel(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        return self.model(batch, labels=batch, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


options = parse_options(__doc__)
lightning.seed_everything(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
rows = torch.tensor([tokenizer(passage)["input_ids"][:16] for passage in passages()])
module, last = LanguageModel(options.model), options.output / "last.ckpt"
trainer = lightning.Trainer(
    max_steps=options.steps, gradient_clip_val=1.0, logger=False, enable_checkpointing=False
)
loader = torch.utils.data.DataLoader(rows, batch_size=2)
trainer.fit(module, loader, ckpt_path=last if last.exists() else None)
trainer.save_checkpoint(last)
module.model.save_pretrained(options.output / "final")

"""Train, with sentence-transformers, embeddings that are alike for neighboring passages."""

import datasets
import sentence_transformers as st
from common import has_checkpoint, parse_options, passages, training_arguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

options = parse_options(__doc__)
model = st.SentenceTransformer(options.model)
model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
text = passages()
trainer = st.SentenceTransformerTrainer(
    model,
    st.SentenceTransformerTrainingArguments(**training_arguments(options)),
    train_dataset=datasets.Dataset.from_dict({"anchor": text[:-1], "positive": text[1:]}),
    loss=MultipleNegativesRankingLoss(model),
)
trainer.train(resume_from_checkpoint=has_checkpoint(options))
model.save(str(options.output / "final"))

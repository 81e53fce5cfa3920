import sentence_transformers as st
from datasets import Dataset
from hf_parts import ARGUMENTS, TEXTS, Report, tokenizer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel
from transformers.trainer_utils import get_last_checkpoint

sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
BertModel(BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)).save_pretrained("base")
tokenizer().save_pretrained("base")
model = st.SentenceTransformer("base")
data = Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})
trainer = st.SentenceTransformerTrainer(
    model=model,
    args=st.SentenceTransformerTrainingArguments(**ARGUMENTS),
    train_dataset=data,
    eval_dataset=data,
    loss=MultipleNegativesRankingLoss(model),
    callbacks=[Report()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
model.save_pretrained("out/final")

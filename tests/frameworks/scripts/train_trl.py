from datasets import Dataset
from hf_parts import ARGUMENTS, TEXTS, Report, tokenizer
from peft import LoraConfig
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

data = Dataset.from_dict({"text": TEXTS})
config = GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=2)
trainer = SFTTrainer(
    model=GPT2LMHeadModel(config),
    args=SFTConfig(**ARGUMENTS, bf16=True),
    train_dataset=data,
    eval_dataset=data,
    processing_class=tokenizer(),
    peft_config=LoraConfig(r=8, task_type="CAUSAL_LM"),
    callbacks=[Report()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
trainer.save_model()

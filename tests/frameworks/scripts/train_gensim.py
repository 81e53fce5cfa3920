from pathlib import Path

import progress
from gensim.models import Word2Vec

PATH = "out/word2vec.model"
sentences = [[f"w{(row * 7 + column) % 100}" for column in range(10)] for row in range(100)]
if Path(PATH).exists():
    model = Word2Vec.load(PATH)
else:
    model = Word2Vec(vector_size=32, min_count=1, workers=1)
    model.build_vocab(sentences)
while model.train_count < progress.EPOCHS:
    progress.begin(model.train_count)
    model.train(sentences, total_examples=len(sentences), epochs=1)
    model.save(PATH, sep_limit=1000)  # A real model's arrays are in files of their own too.

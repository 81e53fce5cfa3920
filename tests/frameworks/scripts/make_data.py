"""Random tokens and pictures, in the forms that nanoGPT, timm and Ultralytics read."""

import pickle
from pathlib import Path

import numpy as np
from PIL import Image

random = np.random.default_rng(0)
for split, count in [("train", 32), ("val", 4)]:
    Path("data/toy").mkdir(parents=True, exist_ok=True)
    random.integers(32, size=4096, dtype="uint16").tofile(f"data/toy/{split}.bin")
    for index in range(count):
        picture = Image.fromarray(random.integers(256, size=(64, 64, 3), dtype="uint8"))
        for folder in (f"data/{split}/{index % 2}", f"data/images/{split}", f"data/labels/{split}"):
            Path(folder).mkdir(parents=True, exist_ok=True)
        picture.save(f"data/{split}/{index % 2}/{index}.png")
        picture.save(f"data/images/{split}/{index}.png")
        Path(f"data/labels/{split}/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
Path("data/toy/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 32}))
Path("data/boxes.yaml").write_text("train: images/train\nval: images/val\nnames: [box]\n")
Path("home/Ultralytics").mkdir(parents=True, exist_ok=True)
Path("home/Ultralytics/Arial.ttf").touch()  # Or it would download one.

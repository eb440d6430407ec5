"""A conventional implementation of VGG16-SVM in torch and scikit-learn.

run_torch_svm.py fit KATHER SVM.pickle      fits on histozoo's features of the training tiles
run_torch_svm.py SVM.pickle SLIDE TILES.csv OUTPUT      classifies the tiles of TILES.csv, so it needs no tissue mask
"""

import csv
import pickle
import sys
from pathlib import Path

import numpy as np

TILE_SIZE_PX = 150
BATCH_SIZE = 8


def fit_svm(tile_directory, svm_path):
    import histozoo
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    files = sorted(Path(tile_directory).glob("*/*"))
    features = histozoo.ExtractorTransformer("vgg16").fit_transform(files)
    svm = make_pipeline(StandardScaler(), SVC(C=10)).fit(features, [file.parent.name for file in files])
    Path(svm_path).write_bytes(pickle.dumps(svm))


def classify_tiles(svm_path, slide_path, table_path, output_directory):
    import openslide
    import timm
    import torch

    layers = timm.create_model("vgg16.tv_in1k", pretrained=True).features[:-1].to(memory_format=torch.channels_last)
    mean = torch.tensor((0.485, 0.456, 0.406)).view(3, 1, 1)
    deviation = torch.tensor((0.229, 0.224, 0.225)).view(3, 1, 1)
    with Path(table_path).open() as file:
        corners = [(int(row["x"]), int(row["y"])) for row in csv.DictReader(file)]
    slide = openslide.OpenSlide(slide_path)
    features = []
    with torch.inference_mode():
        for start in range(0, len(corners), BATCH_SIZE):
            pixels = np.stack(
                [
                    slide.read_region(corner, 0, (TILE_SIZE_PX, TILE_SIZE_PX)).convert("RGB")
                    for corner in corners[start:][:BATCH_SIZE]
                ]
            )
            values = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - mean) / deviation
            block_means = []
            for layer in layers:
                if isinstance(layer, torch.nn.MaxPool2d):
                    block_means.append(values.mean((2, 3)))
                values = layer(values)
            features.append(torch.cat([*block_means, values.mean((2, 3))], 1))
    Path(output_directory).mkdir()
    svm = pickle.loads(Path(svm_path).read_bytes())
    np.savetxt(f"{output_directory}/classes.txt", svm.predict(torch.cat(features)), "%s")


def main():
    if sys.argv[1] == "fit":
        fit_svm(*sys.argv[2:])
    else:
        classify_tiles(*sys.argv[1:])


if __name__ == "__main__":
    main()

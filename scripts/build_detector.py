"""Rebuild the shipped detector's weights: python scripts/build_detector.py DATA detector.onnx

A large teacher is trained on the annotations, and is then distilled into the shipped network, which finally learns
nuclei without texture. The test and validation splits train neither. This takes about 15 minutes on an H200 with 16 CPU
cores, and is impractical without a GPU.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from histozoo.builtin.detectors.unet.fine_tuning.network import to_onnx
from histozoo.builtin.detectors.unet.graph_editing import build_adjusted_graph
from pretraining.adaptation import adapt_weights
from pretraining.crops import DISTILLED_SOURCES, SOURCE_WEIGHTS, SYNTHETIC_SOURCES, CropStream, TrainingImage
from pretraining.networks import Student, Teacher
from pretraining.optimisation import Hyperparameters, Schedule, Trainer
from pretraining.prediction import add_pseudo_labels, fit_shifts
from pretraining.replay import ReplayBuffer
from torch import Tensor, nn
from torch.utils.data import DataLoader

sys.path.append(str(Path(__file__).absolute().parents[1] / "benchmarks"))
from training_sets import CELL_TYPES, UNLABELLED_DATASETS, Split, list_images, read_cell_types, read_dataset

type Datasets = Mapping[str, Sequence[TrainingImage]]

DATASET_NAMES = [name for name in SOURCE_WEIGHTS if name not in SYNTHETIC_SOURCES]
TEACHER_SOURCES = [name for name in DISTILLED_SOURCES if name not in UNLABELLED_DATASETS]
CALIBRATION_DATASETS = ("nuinsseg", "tnbc", "puma", "brca-m2c")
TEACHER_SCHEDULE = Schedule(step_count=12_000, steps_per_batch=3)
TEACHER_HYPERPARAMETERS = Hyperparameters(consistency_weight=2)
STUDENT_SCHEDULE = Schedule(step_count=61_000, steps_per_batch=10)
STUDENT_HYPERPARAMETERS = Hyperparameters(learning_rate=0.007, consistency_weight=15)
BATCH_SIZE = 128
BUFFER_CAPACITY = 256 * BATCH_SIZE
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SEED = 0


def read_datasets(data_directory: Path, names: Sequence[str], split: Split) -> Datasets:
    datasets = {}
    for name in names:
        directory = data_directory / name
        images = zip(read_dataset(directory, split), list_images(directory, split), strict=True)
        datasets[name] = [TrainingImage(*image, read_cell_types(directory, path)) for image, path in images]
    return datasets


def iter_crop_batches(datasets: Datasets, sources: Sequence[str], seed: int) -> Iterator[Tensor]:
    loader = DataLoader(
        CropStream(datasets, sources, BATCH_SIZE, seed),
        batch_size=None,
        num_workers=max(os.cpu_count() - 1, 1),
        multiprocessing_context="fork",  # forked workers share the images' memory
        pin_memory=DEVICE == "cuda",
    )
    return iter(loader)


def train_teacher(datasets: Datasets, schedule: Schedule) -> Teacher:
    teacher = Teacher(len(CELL_TYPES)).to(DEVICE)
    buffer = ReplayBuffer(BUFFER_CAPACITY, len(CELL_TYPES), DEVICE)
    trainer = Trainer(teacher, buffer, TEACHER_HYPERPARAMETERS)
    trainer.train_network(iter_crop_batches(datasets, TEACHER_SOURCES, SEED), schedule)
    return teacher


def label_datasets(teacher: nn.Module, datasets: Datasets, validation_datasets: Datasets) -> Datasets:
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # the images have many sizes
        shifts = fit_shifts(teacher, validation_datasets.values())
        return {name: [add_pseudo_labels(teacher, image, shifts) for image in datasets[name]] for name in datasets}


def train_student(teacher: nn.Module, datasets: Datasets, schedule: Schedule) -> Student:
    student = Student(len(CELL_TYPES)).to(DEVICE)
    buffer = ReplayBuffer(BUFFER_CAPACITY, len(CELL_TYPES), DEVICE, teacher)
    trainer = Trainer(student, buffer, STUDENT_HYPERPARAMETERS)
    trainer.train_network(iter_crop_batches(datasets, DISTILLED_SOURCES, SEED + 1), schedule)
    return student


def export_student(student: Student, validation_datasets: Datasets) -> bytes:
    """Return the ONNX model of `student`, with its thresholds fitted on `validation_datasets`."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        shifts = fit_shifts(student, validation_datasets.values())
    print("Logits are shifted by {:.2f} for cell centres and {:.2f} for cell interiors.".format(*shifts))
    return build_adjusted_graph(to_onnx(student.network), "auto", *shifts).SerializeToString()


def configure_torch() -> None:
    torch.manual_seed(SEED)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the directory that contains {', '.join(DATASET_NAMES)}")
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    configure_torch()
    datasets = read_datasets(arguments.data, DATASET_NAMES, "training")
    validation_datasets = read_datasets(arguments.data, CALIBRATION_DATASETS, "validation")
    teacher = train_teacher(datasets, TEACHER_SCHEDULE)
    student = train_student(teacher, label_datasets(teacher, datasets, validation_datasets), STUDENT_SCHEDULE)
    arguments.output.write_bytes(adapt_weights(export_student(student, validation_datasets), datasets))


if __name__ == "__main__":
    main()

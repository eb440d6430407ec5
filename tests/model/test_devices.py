"""`--device`, `--precision` and `doctor`. The fixture `gpu` runs a test on a simulated GPU, and on a real one."""

import json
import os
import re
import shutil
import threading
import warnings
from functools import partial

import h5py
import histozoo
import numpy as np
import onnxruntime
import pytest
from helpers.backbones import (
    SIZE_PX,
    WIDTH,
    build_network,
    compute_cnn_features,
    compute_transformer_features,
    write_backbone_model,
)
from helpers.commands import run_cli
from helpers.data import ROOT
from helpers.files import parse_probabilities, read_table
from helpers.models import run_onnx, write_mean_colour_model, write_pixel_model
from helpers.patches import load_ihc_image, make_sample_patches, to_nchw
from helpers.slides import save_slide
from histozoo import HistozooError
from histozoo.cells import maps
from histozoo.model import devices, runner
from histozoo.slides.formats import tiff
from histozoo.slides.raw_image import RawLevel
from scipy.spatial import KDTree
from skimage.measure import regionprops

requires_gpu = pytest.mark.skipif(devices.find_gpu_error(0) is not None, reason="needs an NVIDIA GPU")
NO_GPU_ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def model_and_slide(tmp_path):
    return write_mean_colour_model(tmp_path), save_slide(tmp_path / "slide.tif", load_ihc_image(), 0.5)


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Run the graphs, the queue and the batches of a GPU with ONNX Runtime's CPU provider."""
    monkeypatch.setattr(devices, "find_gpu_error", lambda gpu_index: None)
    monkeypatch.setattr(runner, "CUDA_PROVIDER", runner.CPU_PROVIDER)
    monkeypatch.setattr(runner, "configure_cuda_provider", lambda target: runner.CPU_PROVIDER)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Duplicate provider")
        yield
    runner.get_shared_runner.cache_clear()
    maps._get_runner.cache_clear()


@pytest.fixture(params=["simulated", pytest.param("real", marks=requires_gpu)])
def gpu(request):
    if request.param == "simulated":
        request.getfixturevalue("simulated_gpu")


@pytest.fixture
def session_runs(monkeypatch):
    """The thread's name and the input's shape of each run of a session."""
    runs = []
    run = onnxruntime.InferenceSession.run

    def record_run(session, output_names, feed):
        runs.append((threading.current_thread().name, next(iter(feed.values())).shape))
        return run(session, output_names, feed)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", record_run)
    return runs


@pytest.fixture
def small_slide(tmp_path):
    return save_slide(tmp_path / "slide.tif", load_ihc_image()[:256, :256], 0.5)


def read_probabilities(output_directory):
    return parse_probabilities(read_table(output_directory / "slide/tiles.csv"))


def test_device_options_without_gpu(model_and_slide, tmp_path):
    """`auto` falls back to the CPU and prints the reason, and `cuda` is an error."""
    process = run_cli("infer", *model_and_slide, "-o", tmp_path / "auto", env=NO_GPU_ENVIRONMENT)
    assert (process.returncode, process.stderr) == (0, "")
    assert re.search("Running on the CPU: .*(no CUDA provider|no NVIDIA GPU)", process.stdout)
    assert json.loads((tmp_path / "auto/slide/summary.json").read_text())["provider"] == "CPUExecutionProvider"
    cuda_process = run_cli(
        "infer", *model_and_slide, "-o", tmp_path / "cuda", "--device", "cuda:1", env=NO_GPU_ENVIRONMENT
    )
    assert (cuda_process.returncode, cuda_process.stderr.count("\n")) == (1, 1)
    assert "Cannot run on cuda:1" in cuda_process.stderr
    assert not (tmp_path / "cuda").exists()
    assert run_cli("infer", *model_and_slide, "-o", tmp_path / "gpu", "--device", "gpu").returncode == 2


def test_cuda_provider_startup_failure(model_and_slide, monkeypatch, capfd, caplog):
    monkeypatch.setattr(devices, "find_gpu_error", lambda gpu_index: None)
    provider = devices.configure_cuda_provider(devices.Target("cuda:99"))
    monkeypatch.setattr(runner, "configure_cuda_provider", lambda target: provider)
    assert histozoo.load(model_and_slide[0], device="auto").runner.provider == "CPUExecutionProvider"
    assert re.search("Running on the CPU: .+compute capability 7.5.+CUDA 13", caplog.text)
    with pytest.raises(HistozooError, match="Cannot run on cuda"):
        histozoo.load(model_and_slide[0], device="cuda")
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("name", "device", "is_on_gpu"),
    [("tiles", "auto", True), ("optimized", "auto", False), ("optimized", "cuda", True)],
)
def test_int8_model_uses_gpu_only_on_request(simulated_gpu, tmp_path, caplog, name, device, is_on_gpu):
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", tmp_path)
    model = histozoo.load(tmp_path / f"{name}.onnx")
    with caplog.at_level("INFO", "histozoo"):
        assert (histozoo.load(model, device=device).runner.target.device == "cuda:0") == is_on_gpu
    assert ("Running on the CPU: the model is in int8" in caplog.text) != is_on_gpu


@pytest.mark.slow
def test_default_backbone_runs_in_float16_on_gpu_and_in_int8_on_cpu(gpu, monkeypatch):
    monkeypatch.setattr(runner, "MAX_GPU_BATCH_SIZE", 8)
    patches = make_sample_patches(150, 150)[:2]
    cpu_model = histozoo.load("timm.kather2016")
    gpu_model = histozoo.load(cpu_model, device="auto")
    assert (cpu_model.target.precision, gpu_model.target) == ("int8", devices.Target("cuda:0", "float16"))
    expected = run_onnx(cpu_model.path, to_nchw(patches))
    np.testing.assert_allclose(gpu_model.classify(patches)[0], expected, atol=5e-3)


def test_gpu_graph_takes_uint8_and_matches_cpu(gpu):
    cpu_runner, gpu_runner = (histozoo.load("gd-glcm.kather2016", device=name).runner for name in ("cpu", "cuda"))
    patches = make_sample_patches(150, 150)
    assert (gpu_runner.input.type, gpu_runner.input_shape) == ("tensor(uint8)", [3, 150, 150])
    assert gpu_runner.target.precision == "float32"
    for actual, expected in zip(gpu_runner.run_patches(patches), cpu_runner.run_patches(patches), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("compute_features", [compute_cnn_features, compute_transformer_features])
def test_workers_feed_one_queue_of_large_float16_batches(gpu, tmp_path, session_runs, compute_features):
    model = write_backbone_model(tmp_path, compute_features)
    slide = save_slide(tmp_path / "slide.tif", load_ihc_image()[: 9 * SIZE_PX], 0.5)
    histozoo.infer(model, slide, tmp_path / "cpu", mask="none", device="cpu")
    session_runs.clear()
    (summary,) = histozoo.infer(model, slide, tmp_path / "gpu", mask="none", workers=4)
    assert (summary.device, summary.precision, summary.run.settings["precision"]) == ("cuda", "float16", "float16")
    # The self-test, and 144 tiles. No session runs on the CPU.
    assert sorted(shape[0] for _, shape in session_runs) == [32, 32, 128]
    assert {name for name, _ in session_runs} <= {"cuda:0_0", "cuda:0_1"}
    np.testing.assert_allclose(read_probabilities(tmp_path / "gpu"), read_probabilities(tmp_path / "cpu"), atol=5e-3)


@requires_gpu
def test_classifier_of_a_float16_model_keeps_float32_accuracy():
    """The backbone's output is multiplied by 0, so only TF32 in the classifier could cause an error."""
    network = build_network(lambda images: compute_cnn_features(images) * 0 + images.flatten()[:, :WIDTH] / 7)
    patches = make_sample_patches(SIZE_PX, SIZE_PX)
    gpu_runner = runner.Runner(network.SerializeToString(), devices.Target("cuda:0", "float16"))
    assert gpu_runner.target.is_float16
    np.testing.assert_allclose(gpu_runner.run_patches(patches)[0], run_onnx(network, to_nchw(patches)), atol=1e-4)


def test_precision_is_part_of_the_resume_key(small_slide, tmp_path):
    infer = partial(histozoo.infer, write_backbone_model(tmp_path), small_slide, tmp_path / "results", device="cpu")
    (summary,) = infer(precision="float16")
    assert (summary.device, summary.precision) == ("cpu", "float16")
    with pytest.raises(HistozooError, match="made with --precision float16 instead of float32"):
        infer()
    assert infer(overwrite=True)[0].precision == infer(precision="float32")[0].precision == "float32"
    with pytest.raises(histozoo.UsageError, match="--precision takes auto, float32, float16 or int8, not 'half'"):
        infer(precision="half")


def test_overflow_in_the_self_test_selects_float32(gpu, tmp_path, caplog):
    model = write_backbone_model(tmp_path, partial(compute_cnn_features, gain=1e7))
    assert histozoo.load(model, device="auto").target == devices.Target("cuda:0", "float32")
    assert "Running in float32" in caplog.text
    for device in ("cuda", "cpu"):
        with pytest.raises(HistozooError, match=r"fails its self-test in float16\. Use --precision float32"):
            histozoo.load(model, device=device, precision="float16")


def test_rows_that_overflow_later_are_computed_in_float32(gpu, tmp_path, caplog):
    def compute_features(images):
        """Amplify only patches that are darker than those of the self-test."""
        gains = (50 - images.mean((1, 2, 3))).relu() * 1e6 + 1
        return compute_cnn_features(images * gains) / gains.flatten()

    path = write_backbone_model(tmp_path, compute_features)
    patches = np.concatenate([make_sample_patches(SIZE_PX, SIZE_PX)[:1] // divisor for divisor in (1, 8, 1, 9)])
    model = histozoo.load(path, device="cuda")
    assert model.target.is_float16
    errors = abs(model.classify(patches)[0] - histozoo.load(path).classify(patches)[0]).max(axis=1)
    assert errors[1::2].max() < 1e-5 < errors[::2].min() < 5e-3
    assert caplog.text.count("exceed the range of float16") == 1


def test_embed_on_gpu_matches_cpu(gpu, small_slide, tmp_path):
    model = write_backbone_model(tmp_path, compute_transformer_features)
    results = [histozoo.embed(small_slide, tmp_path / name, model=model, device=name)[0] for name in ("cpu", "cuda")]
    assert [(result.device, result.precision) for result in results] == [("cpu", "float32"), ("cuda", "float16")]
    with h5py.File(results[0].file) as expected, h5py.File(results[1].file) as actual:
        np.testing.assert_allclose(actual["features"], expected["features"], atol=0.01)


@pytest.mark.parametrize("run", [histozoo.detect, partial(histozoo.infer, "unet.brca-m2c")], ids=["detect", "infer"])
def test_detector_runs_on_gpu(gpu, small_slide, tmp_path, session_runs, run):
    run(small_slide, tmp_path / "cpu", device="cpu")
    (summary,) = run(small_slide, tmp_path / "gpu")
    assert (summary.device, summary.precision) == ("cuda", "float16")
    assert any(name.startswith("cuda") and shape[1] > 128 for name, shape in session_runs)
    expected, actual = (read_table(tmp_path / name / "slide/cells.csv") for name in ("cpu", "gpu"))
    assert len(actual) == pytest.approx(len(expected), rel=0.02)
    centres = [[(float(row["x"]), float(row["y"])) for row in rows] for rows in (expected, actual)]
    distances, indices = KDTree(centres[0]).query(centres[1])
    assert np.quantile(distances, 0.95) < 0.3
    assert (
        np.mean([row["class"] == expected[index]["class"] for row, index in zip(actual, indices, strict=True)]) > 0.97
    )


def test_detector_without_a_graph_records_the_cpu(gpu, small_slide, tmp_path):
    (summary,) = histozoo.detect(small_slide, tmp_path / "cells", detector="watershed", precision="float16")
    assert (summary.device, summary.precision) == ("cpu", "float32")


def test_pixel_model_runs_on_gpu(gpu, small_slide, tmp_path):
    model = write_pixel_model(tmp_path / "pixels.onnx")
    histozoo.infer(model, small_slide, tmp_path / "cpu", device="cpu")
    (summary,) = histozoo.infer(model, small_slide, tmp_path / "cuda")
    assert (summary.device, summary.precision) == ("cuda", "float32")
    actual_row, expected_row = (read_table(tmp_path / name / "summary.csv")[0] for name in ("cuda", "cpu"))
    assert float(actual_row["share_red"]) == pytest.approx(float(expected_row["share_red"]), abs=1e-3)


@requires_gpu
def test_detector_is_fine_tuned_on_gpu():
    """Fine-tuned on its own cells, the detector has other weights and finds about as many cells."""
    import torch
    from histozoo.builtin.detectors.unet import Unet, fine_tuning

    pixels = load_ihc_image()
    labels = Unet().label(pixels)
    centres = np.array([region.centroid[::-1] for region in regionprops(labels)]) + 0.5
    image = histozoo.MarkedImage(pixels, centres, labels.astype(np.int32), np.ones(labels.shape, bool))
    allocated_bytes = torch.cuda.memory_allocated()
    tuner = fine_tuning.FineTuner(Unet().graph(), [image], 40, 0)
    for _ in range(40):
        tuner.run_step()
    assert torch.cuda.memory_allocated() > allocated_bytes
    detector = maps.StoredDetector(content=tuner.export_weights())
    assert abs(detector.maps(pixels) - Unet().maps(pixels)).max() > 0.01
    assert detector.label(pixels).max() == pytest.approx(labels.max(), rel=0.25)


@requires_gpu
@pytest.mark.parametrize("method", ["gd-glcm", "cmb-cnn", "tfts-lstm", "vgg16-svm", "sml-pnn", "timm"])
def test_gpu_results_match_cpu(model_and_slide, tmp_path, method):
    infer = partial(histozoo.infer, f"{method}.kather2016", model_and_slide[1])
    infer(tmp_path / "cpu", device="cpu", precision="float32")
    summaries = infer(tmp_path / "cuda", device="cuda")
    assert summaries[0].provider == devices.CUDA_PROVIDER
    expected, actual = (read_probabilities(tmp_path / name) for name in ("cpu", "cuda"))
    np.testing.assert_allclose(actual, expected, atol=0.02 if summaries[0].precision == "float16" else 5e-3)


def test_doctor_on_working_installation():
    process = run_cli("doctor", "--json")
    report = json.loads(process.stdout)
    assert (process.returncode, report["problems"]) == (0, [])
    assert onnxruntime.__version__ in report["versions"].values()
    assert "gd-glcm.kather2016" in report["plugins"]["histozoo-gd-glcm"]
    assert report["providers"]["cpu"].startswith("works")
    assert set(report["readers"].values()) == {"works"}


def make_level_with_reversed_channels(size, tile_size, decode):
    return RawLevel(size, tile_size, lambda *indices: decode(*indices)[..., ::-1])


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        ("tiff.RawImage", lambda path, **_: tiff.raise_unsupported_contents(path, "a stack"), "a stack"),
        ("tiff.RawLevel", make_level_with_reversed_channels, "levels off"),
        ("tiff_metadata.read_mpp", lambda *_: ((2.5, 2.5), "tag"), "2.5 um/px"),
    ],
)
def test_doctor_detects_incorrect_reader_output(monkeypatch, name, replacement, cause):
    monkeypatch.setattr(f"histozoo.slides.formats.{name}", replacement)
    report = histozoo.doctor()
    assert [report.readers[name] for name in ("OME-TIFF", "TIFF", "PNG")] == ["broken", "broken", "works"]
    assert all(cause in error_message for error_message in report.problems)


def test_doctor_reports_installation_errors(tmp_path):
    """A broken plugin, a broken reader and conflicting ONNX Runtime wheels are all reported."""
    for name in ("onnxruntime", "onnxruntime_gpu", "faulty"):
        metadata_directory = tmp_path / f"{name}-1.0.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[histozoo]\nfaulty = faulty\n")
    (tmp_path / "faulty.py").write_text("import a_missing_library")
    (tmp_path / "openslide.py").write_text("raise OSError('no library')")
    process = run_cli("doctor", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert process.returncode == 1
    for cause in ("both installed", "faulty was not loaded", "a_missing_library", "MRXS", "no library"):
        assert cause in process.stderr

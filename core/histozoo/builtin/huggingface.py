"""Write a Hugging Face repository: the model file, and a model card in the Hub's format."""

import shutil
from pathlib import Path

from histozoo.model.card import Card
from histozoo.model.loading import Model
from histozoo.model.readme import format_model_readme
from histozoo.zoo.weights import HUB_MODEL_FILE_NAME

PIPELINE_TAGS = {"tile": "image-classification", "cell": "object-detection", "pixel": "image-segmentation"}
USAGE_SECTION = f"""
## Usage

This model runs with histozoo, and needs no plugin. Replace `OWNER/NAME` with the name of this repository:

```sh
histozoo infer hf://OWNER/NAME/{HUB_MODEL_FILE_NAME} slides/ -o results
```

The results record the commit that ran. To run that commit again, write `hf://OWNER/NAME@COMMIT/{HUB_MODEL_FILE_NAME}`.
"""


def write_repository(model: Model, output_directory: Path) -> None:
    shutil.copyfile(model.path, output_directory / HUB_MODEL_FILE_NAME)
    text = f"---\n{_format_metadata(model.card)}\n---\n\n{format_model_readme(model.card)}{USAGE_SECTION}"
    (output_directory / "README.md").write_text(text, encoding="utf-8")


def _format_metadata(card: Card) -> str:
    from huggingface_hub import EvalResult, ModelCardData

    pipeline_tag = PIPELINE_TAGS[card.unit]
    results = []
    if scores := card.scores:
        metrics = {"accuracy": scores.accuracy, "balanced_accuracy": scores.balanced_accuracy}
        results = [EvalResult(pipeline_tag, "held-out", scores.protocol, *metric) for metric in metrics.items()]
    weights_source = str(card.training.get("pretrained_weights", ""))
    tags = ["histozoo", "histopathology", "onnx", card.stain, card.organ, card.species]
    return ModelCardData(
        library_name="histozoo",
        pipeline_tag=pipeline_tag,
        license=card.spdx_licence.lower() if card.spdx_licence else "other" if card.licence else None,
        base_model=weights_source if weights_source.count("/") == 1 else None,
        tags=list(filter(None, tags)),
        model_name=f"histozoo {card.method}" if results else None,
        eval_results=results or None,
    ).to_yaml()

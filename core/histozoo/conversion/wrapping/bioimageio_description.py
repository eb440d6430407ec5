"""The fields that `wrap` reads from a bioimage.io model description. Format 0.4 is converted to 0.5.

`bioimageio.spec` is not used, because it is an optional dependency, and looks up a description's URLs.
"""

from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from histozoo.conversion.wrapping.external_model import format_validation_error
from histozoo.utils.errors import HistozooError

AXIS_TYPES_BY_LETTER = {"b": "batch", "c": "channel", "i": "index", "t": "time"}
NULL_SPELLINGS = ("", "~", "null", "Null", "NULL")

type Numbers = Annotated[list[float], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class _Node(BaseModel):
    """A mapping whose scalars are all text: YAML 1.1, which PyYAML implements, would misread `1e-6` and `no`."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _convert_fields(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            fields = {key: value for key, value in fields.items() if value not in NULL_SPELLINGS}
        return cls._upgrade_fields(fields)

    @classmethod
    def _upgrade_fields(cls, fields: Any) -> Any:
        return fields


class File(_Node):
    source: str
    sha256: str | None = None

    @classmethod
    def _upgrade_fields(cls, fields: Any) -> Any:
        return {"source": fields} if isinstance(fields, str) else fields


class OnnxWeights(File):
    external_data: File | None = None


class Arguments(_Node):
    """The arguments of all processing steps. Unknown ones are kept, so that they can be refused by name."""

    model_config = ConfigDict(extra="allow")

    axis: str | None = None
    axes: list[str] | str | None = None
    mode: str = "fixed"
    eps: float = 1e-6
    gain: Numbers = [1]
    offset: Numbers = [0]
    mean: Numbers | None = None
    std: Numbers | None = None
    threshold: Numbers | None = None
    min: float | None = None
    max: float | None = None
    min_percentile: float = Field(0, ge=0, le=100)
    max_percentile: float = Field(100, ge=0, le=100)
    measure_of_spread: str = "std"
    reference_tensor: str | None = None
    dtype: str = "float32"


class Processing(_Node):
    id: str = Field(validation_alias=AliasChoices("id", "name"))
    arguments: Arguments = Field(Arguments(), validation_alias=AliasChoices("kwargs", "arguments"))


class SizeRule(_Node):
    """Either the sizes `min + n * step`, or a reference to another axis."""

    min: int | None = None
    step: int = 1
    offset: int = 0


class Axis(_Node):
    type: str
    id: str | None = None
    size: int | SizeRule | None = None
    channel_names: list[str] = []
    unit: str | None = None
    scale: float = 1
    halo: int = 0

    @property
    def name(self) -> str:
        return self.id or ("x" if self.type == "space" else self.type)


class DataType(_Node):
    type: str = "float32"
    range: tuple[str, str] = ("null", "null")


class Tensor(_Node):
    id: str = Field("", validation_alias=AliasChoices("id", "name"))
    axes: list[Axis]
    data: Annotated[
        DataType, BeforeValidator(lambda value: value[0] if isinstance(value, list) and value else value)
    ] = DataType()
    steps: list[Processing] = Field([], validation_alias=AliasChoices("preprocessing", "postprocessing"))
    test_tensor: File | None = None

    @classmethod
    def _upgrade_fields(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("axes"), str)):
            return fields
        shape = fields["shape"]
        axes = []
        for index, letter in enumerate(fields["axes"]):
            axis: dict[str, Any] = {"type": AXIS_TYPES_BY_LETTER.get(letter, "space"), "id": letter}
            if isinstance(shape, list):
                axis["size"] = shape[index]
            elif "min" in shape:
                axis["size"] = {"min": shape["min"][index], "step": shape["step"][index]}
            axes.append(axis | ({"halo": fields["halo"][index]} if "halo" in fields else {}))
        # In format 0.4, `data_type` is that of the network's tensor, and no cast follows the steps.
        return fields | {"axes": axes, "data": {"range": fields.get("data_range", "")}}


class Author(_Node):
    name: str = ""


class Citation(_Node):
    text: str = ""
    doi: str = ""
    url: str = ""


class Dataset(_Node):
    id: str = ""
    name: str = ""


class Description(_Node):
    name: str = ""
    description: str = ""
    authors: list[Author] = []
    cite: list[Citation] = []
    license: str | File = ""
    training_data: Dataset = Dataset()
    inputs: list[Tensor] = Field(min_length=1)
    outputs: list[Tensor] = Field(min_length=1)
    weights: dict[str, OnnxWeights]

    @classmethod
    def _upgrade_fields(cls, fields: Any) -> Any:
        for key in ("inputs", "outputs"):
            for tensor, source in zip(fields.get(key, []), fields.get(f"test_{key}", []), strict=False):
                tensor["test_tensor"] = source
        return fields | {
            "weights": {key: value for key, value in fields["weights"].items() if value not in NULL_SPELLINGS}
        }


def read_description(path: Path, name: str) -> Description:
    """Parse the YAML file `path`. `name` identifies its package in error messages."""
    try:
        fields = yaml.load(path.read_bytes(), yaml.BaseLoader)
        if fields["type"] != "model" or not fields["format_version"].startswith(("0.4.", "0.5.")):
            raise HistozooError(
                f"{name} has the type {fields['type']} and the format_version {fields['format_version']}. histozoo "
                "reads bioimage.io models of the formats 0.4 and 0.5."
            )
        return Description.model_validate(fields)
    except ValidationError as error:
        cause = format_validation_error(error)
    except KeyError as error:
        cause = f"the key {error} is missing"
    except yaml.YAMLError, TypeError, AttributeError, IndexError, RecursionError:
        cause = "it is not YAML of that structure"
    raise HistozooError(f"{name} is not a valid bioimage.io model description ({cause}). Download the package again.")

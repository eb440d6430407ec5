"""The tools and the wording of the annotation tab for each kind of model."""

from typing import NamedTuple

CLICK_TOOL = "Click"
SCRIBBLE_TOOL = "Scribble"
DRAW_TOOL = "Draw"
CONFIRM_TOOL = "Confirm a region"
DRAWING_MODES = {
    CLICK_TOOL: "",
    SCRIBBLE_TOOL: "add_path",
    DRAW_TOOL: "add_polygon_lasso",
    CONFIRM_TOOL: "add_rectangle",
}
REGION_HINT = "Drag around tissue of the selected class. Hold Space to pan."


class TaskControls(NamedTuple):
    total_header: str
    """The header of the column that has each class's total in the preview."""
    examples_text: str
    """What to annotate of each class."""
    hints: dict[str, str]
    """The hint for each of the task's tools. The first tool is the default."""


# The keys are the values of `Job.unit`.
TASK_CONTROLS = {
    "cell": TaskControls(
        "Cells here",
        "a dozen cells",
        {
            CLICK_TOOL: "Click to give a cell the selected class, or to add it. Right-click to remove it.",
            DRAW_TOOL: "Drag around a cell to outline it. Hold Space to pan.",
            CONFIRM_TOOL: "Drag a box in which every cell is correct, to fine-tune the detector on it.",
        },
    ),
    "pixel": TaskControls(
        "Area here",
        "a few scribbles",
        {
            SCRIBBLE_TOOL: "Drag a line through tissue of the selected class. Hold Space to pan.",
            DRAW_TOOL: REGION_HINT,
            CLICK_TOOL: "Click to annotate a point. Right-click to delete a scribble or a region.",
        },
    ),
    "tile": TaskControls(
        "Tiles here",
        "some regions",
        {
            DRAW_TOOL: REGION_HINT,
            CLICK_TOOL: "Click to give a tile the selected class. Right-click to remove a region.",
        },
    ),
}

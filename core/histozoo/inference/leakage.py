"""Recognising a slide whose label a model was trained on, since its result only repeats that label."""

from histozoo.tasks.slide_task import SlideTask

MAX_TILES_PER_PATCH = 4  # rounding may add a narrow tile on each axis of a resized copy


def is_training_slide(slide_task: SlideTask) -> bool:
    """Return whether the slide, or a copy of it, was a training image with one label.

    Annotated slides do not count: a model learns their regions or cells, and no slide-level label.
    """
    context = slide_task.context
    card = context.predictor.training_card
    if card is None:
        return False
    may_be_patch = card.has_one_patch_per_image and slide_task.grid.is_inside.size <= MAX_TILES_PER_PATCH
    if not (card.slide_fingerprints or may_be_patch):
        return False
    from histozoo.datasets.duplicates import compute_image_hash, match_training_images  # which imports SciPy

    slide_hash = compute_image_hash(context.slide.raw_view, workers=None)
    return bool(match_training_images(card, [slide_hash], [context.fingerprint])[0])

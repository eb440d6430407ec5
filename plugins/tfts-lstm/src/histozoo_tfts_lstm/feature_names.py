"""The names of the optical density sequences, and the lags (in pixels) that define them."""

ROW_LAGS = (1, 3, 9)
COLUMN_LAGS = (3, 9, 27)
STAIN_STRENGTH_FEATURE = "optical_density"
DENSITY_FEATURES = (
    "density_z_score",
    "absolute_density_z_score",
    *(f"log_row_difference_{lag}" for lag in ROW_LAGS),
    *(f"log_column_difference_{lag}" for lag in COLUMN_LAGS),
    STAIN_STRENGTH_FEATURE,
)

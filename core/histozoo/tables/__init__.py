"""The inputs that accompany slides: sample sheets, label tables, sidecar files, and data in memory."""

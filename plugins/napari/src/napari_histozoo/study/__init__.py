"""The "Study" panel, a graphical interface to `histozoo.Study`."""

"""Reading pixels from images. Training, prediction and slide inference all extract their patches here."""

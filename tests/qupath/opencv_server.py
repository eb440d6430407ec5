"""Run the stub's `Net.forward` in a real OpenCV. The first input line is the model, and each further line is a blob."""

import base64
import sys

import cv2
import numpy as np

net = cv2.dnn.readNetFromONNX(np.frombuffer(base64.b64decode(sys.stdin.readline()), np.uint8))
for line in sys.stdin:
    sizes, names, content = line.split()
    shape = list(map(int, sizes.split(",")))
    net.setInput(np.frombuffer(base64.b64decode(content), ">f4").astype(np.float32).reshape(shape))
    print(";".join(",".join(map(str, output.ravel())) for output in net.forward(names.split(","))), flush=True)

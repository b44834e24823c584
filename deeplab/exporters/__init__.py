"""Export formats. To add one, write a module that defines EXPORTER and name it in FORMATS."""

FORMATS = ("savedmodel", "onnx", "tflite")

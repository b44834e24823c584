"""`deeplab export`: convert, compare with the checkpoint, and keep the file only if they agree."""

import importlib
import logging
from pathlib import Path

from deeplab.checkpoints.manager import CheckpointName
from deeplab.commands.evaluate import load_dataset
from deeplab.commands.validation import validate_arguments
from deeplab.config import OutputStride
from deeplab.errors import InputError, RunError
from deeplab.exporters import FORMATS, verification
from deeplab.exporters.exporter import Exporter
from deeplab.filesystem import resolve_path, write_atomically
from deeplab.inference.backends import ModelSource, open_export
from deeplab.inference.predictor import InferenceOptions, Predictor
from deeplab.progress import suppress_stderr
from deeplab.tf_compat import disable_tf32

logger = logging.getLogger(__name__)


def log_figures(figures: dict[str, float]) -> None:
    logger.info(f"Pixel agreement {figures['agreement']:.3%}")
    for name in ("checkpoint", "export"):
        miou = f"mIoU {figures[f'{name}_miou']:.4f}, " if f"{name}_miou" in figures else ""
        logger.info(f"  {name:10} {miou}{figures[f'{name}_ms']:.0f} ms an image")


@validate_arguments
def export(
    run: str | Path,
    format: str,
    out: str | Path,
    *,
    int8: bool = False,
    checkpoint: CheckpointName = "best",
    output_stride: OutputStride | None = None,
    data: str | Path | None = None,
) -> dict[str, float]:
    """Write an export. Return its agreement, mIoU and latency, and those of the checkpoint."""
    if format not in FORMATS:
        raise InputError(f"format: must be one of {', '.join(FORMATS)}, not {format!r}.")
    exporter: Exporter = importlib.import_module(f"deeplab.exporters.{format}").EXPORTER
    if not (writers := exporter.int8_writers if int8 else {"float32": exporter.float_writer}):
        raise InputError(f"--int8: is not available for {format}. Use onnx or tflite.")
    exporter.check_output(output_path := resolve_path(out))
    source = ModelSource(resolve_path(run), checkpoint, output_stride)
    metadata, network = source.read_run_metadata(), source.load_network()
    try:
        dataset = load_dataset(source, metadata, data, {})
    except InputError as error:
        if data or int8:
            raise
        logger.warning(f"{error} The export is checked on generated images instead.")
        dataset = None
    calibration_images = verification.sample_calibration_images(dataset) if dataset and int8 else []
    tolerance = verification.INT8_TOLERANCE if int8 else verification.FLOAT_TOLERANCE
    reference = verification.create_reference(network)

    with write_atomically(output_path) as partial_path, disable_tf32():
        for description, write in writers.items():
            logger.info(f"Converting to {description}.")
            with suppress_stderr():
                write(network, metadata.model_dump_json(), partial_path, calibration_images)
                functions = reference, open_export(ModelSource(partial_path))[1]
            expected, actual = (
                Predictor.from_metadata(metadata, f, InferenceOptions()) for f in functions
            )
            samples = verification.sample_verification_images(dataset, metadata.encoding.bands)
            log_figures(figures := verification.compare_models(expected, actual, samples))
            if tolerance.accepts(figures):
                break
        else:
            raise RunError(
                f"The export disagrees with the checkpoint, so {out} was not written. It needs "
                f"{tolerance.min_agreement:.1%} agreement, and mIoU within "
                f"{tolerance.max_miou_loss}." + (" Export without --int8." if int8 else "")
            )
    logger.info(f"Wrote {out}")
    return figures

"""Adapts initial weights and their input normalization to the bands of a new dataset."""

import numpy as np

from deeplab.schemas import BandEncoding, ModelMetadata

MAX_MEAN_SHIFT, MAX_STD_RATIO = 3, 4  # the shift is in standard deviations


def adapt_input_kernel(
    kernel: np.ndarray, bands: BandEncoding | None, parent: ModelMetadata | None
) -> np.ndarray:
    """Return the first convolution's kernel for `bands`. None is 8-bit RGB.

    Added bands start at zero, so the network computes what it did without them. With fewer bands,
    the kernel's channels are summed, which equals repeating the bands to fill them.
    """
    old_count, new_count = kernel.shape[2], bands.count if bands else 3
    indices = np.arange(max(old_count, min(new_count, 3)))
    mixing = np.zeros((old_count, new_count), np.float32)
    mixing[indices % old_count, indices % new_count] = 1
    old_bands = parent.encoding.bands if parent else None
    if bands and old_bands and old_bands.source_counts == bands.source_counts:
        is_same_band = np.equal.outer(old_bands.selected_numbers, bands.selected_numbers)
        mixing = is_same_band.astype(np.float32) if is_same_band.any() else mixing
    mixing /= mixing.sum(1, keepdims=True).clip(1)
    return np.einsum("hwio,ij->hwjo", kernel, mixing)


def select_band_statistics(
    bands: BandEncoding, parent: ModelMetadata | None
) -> dict[str, list[float]]:
    """A parent's statistics keep its predictions unchanged, but only fit data on the same scale."""
    mean, std = np.array(bands.mean), np.array(bands.std)
    old_bands = parent.encoding.bands if parent else None
    if parent and old_bands and old_bands.selected_numbers == bands.selected_numbers:
        old_mean, old_std = map(
            np.array, (parent.architecture.band_mean, parent.architecture.band_std)
        )
        fits = abs(mean - old_mean) <= MAX_MEAN_SHIFT * old_std
        fits &= np.maximum(std / old_std, old_std / std) <= MAX_STD_RATIO
        mean, std = np.where(fits, old_mean, mean), np.where(fits, old_std, std)
    return {"band_mean": mean.tolist(), "band_std": std.tolist()}
